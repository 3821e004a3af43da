#include "scheduler/shared.hpp"

namespace trickle::scheduler {

bool enabled = true;
int max_workers = 4;
Shared *shared = nullptr;

namespace {

Size shared_size() {
    static_assert(sizeof(Shared) % alignof(Database) == 0);
    return sizeof(Shared) + sizeof(Database) * max_worker_processes;
}

void attach(void *memory, bool is_new) {
    shared = static_cast<Shared *>(memory);
    if (!is_new)
        return;
    SpinLockInit(&shared->mutex);
    for (Database &database : shared->databases()) {
        for (pg_atomic_uint32 *word : {&database.oid, &database.reload, &database.recheck, &database.jobs_done})
            pg_atomic_init_u32(word, 0);
        database.changed.init();
        ConditionVariableInit(&database.refreshed);
    }
}

} // namespace

void ChangeBits::init() {
    for (pg_atomic_uint32 &each : words_)
        pg_atomic_init_u32(&each, 0);
}

bool ChangeBits::set(Oid table) {
    // The commit must be visible before the bit is read, or a scheduler that clears it could miss both.
    pg_memory_barrier();
    return !test(table) && !(pg_atomic_fetch_or_u32(&word(table), mask(table)) & mask(table));
}

bool ChangeBits::test(Oid table) {
    return pg_atomic_read_u32(&word(table)) & mask(table);
}

bool ChangeBits::clear(Oid table) {
    return pg_atomic_fetch_and_u32(&word(table), ~mask(table)) & mask(table);
}

void request_shared_memory() {
    pg::request_shared_area({"trickle scheduler", shared_size, attach});
}

Database *find_database(Oid oid) {
    for (Database &database : shared ? shared->databases() : std::span<Database>())
        if (pg_atomic_read_u32(&database.oid) == oid)
            return &database;
    return nullptr;
}

void wake(const Presence &process) {
    if (Latch *latch = with_mutex([&] { return process.latch; }))
        SetLatch(latch);
}

void request_scheduler(Oid database) {
    with_mutex([&] {
        constexpr int room = std::size(Shared{}.requests);
        Oid *end = shared->requests + std::min(shared->request_count, room);
        if (shared->request_count > room || std::find(shared->requests, end, database) != end)
            return;
        if (shared->request_count < room)
            *end = database;
        shared->request_count++;
    });
    wake(shared->launcher);
}

} // namespace trickle::scheduler
