#include "relay/hints.hpp"

#include "pg/shared_memory.hpp"

namespace trickle::relay {

namespace {

struct Slot {
    Oid database;
    feed::ConsumerId group;
    Hint hint;
};

struct Hints {
    slock_t mutex;
    Slot slots[8192];

    /// A database's groups have small consecutive numbers.
    Slot &slot_for(feed::ConsumerId group) { return slots[(MyDatabaseId * 1021 + group) % std::size(slots)]; }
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

Hint get_hint(feed::ConsumerId group) {
    Slot slot = hints ? pg::with_spinlock(hints->mutex, [&] { return hints->slot_for(group); }) : Slot{};
    return slot.database == MyDatabaseId && slot.group == group ? slot.hint : Hint{};
}

void store_hint(feed::ConsumerId group, const Hint &hint) {
    if (hints)
        pg::with_spinlock(hints->mutex, [&] { hints->slot_for(group) = {MyDatabaseId, group, hint}; });
}

} // namespace trickle::relay
