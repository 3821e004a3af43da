#include "relay/groups/hints.hpp"

#include "pg/session/shared_memory.hpp"

namespace trickle::relay {

namespace {

struct Slot {
    Oid database;
    Oid key;
    Hint hint;
};

struct Hints {
    slock_t mutex;
    /// A prime number of them, since the keys of a group's seats are a power of two apart.
    Slot slots[12289];

    /// A database's groups have small consecutive numbers.
    Slot &slot_for(Oid key) { return slots[(MyDatabaseId * 1021 + key) % std::size(slots)]; }
};

/// Null unless the library was preloaded.
Hints *hints = nullptr;

} // namespace

void request_hint_memory() {
    pg::request_shared_area({"trickle groups", [] { return sizeof(Hints); },
                             [](void *memory, bool is_new) {
                                 hints = static_cast<Hints *>(memory);
                                 if (is_new)
                                     SpinLockInit(&hints->mutex);
                             }});
}

Hint get_hint(Oid key) {
    Slot slot = hints ? pg::with_spinlock(hints->mutex, [&] { return hints->slot_for(key); }) : Slot{};
    return slot.database == MyDatabaseId && slot.key == key ? slot.hint : Hint{};
}

void change_hint(Oid key, void (*change)(void *, Hint &), void *argument) {
    if (hints)
        pg::with_spinlock(hints->mutex, [&] {
            Slot &slot = hints->slot_for(key);
            if (slot.database != MyDatabaseId || slot.key != key)
                slot = {MyDatabaseId, key, {}};
            change(argument, slot.hint);
        });
}

} // namespace trickle::relay
