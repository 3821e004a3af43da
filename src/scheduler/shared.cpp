#include "scheduler/shared.hpp"

#include "pg/session/shared_memory.hpp"
#include "worker/task.hpp"

namespace trickle::scheduler {

namespace {

struct Shared {
    /// Guards the count, and each database's OID and timetable against other writers.
    slock_t mutex;
    /// Of the places that have ever been used.
    std::size_t count;
    Database databases[max_databases];
};

/// Null unless the library was preloaded.
Shared *shared = nullptr;

} // namespace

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

void Database::announce() {
    if (pg_atomic_exchange_u32(&has_news, 1) == 0)
        worker::wake_launcher();
}

void request_shared_memory() {
    pg::request_shared_area({"trickle scheduler", [] { return sizeof(Shared); },
                             [](void *memory, bool is_new) {
                                 shared = static_cast<Shared *>(memory);
                                 if (!is_new)
                                     return;
                                 SpinLockInit(&shared->mutex);
                                 for (Database &database : shared->databases)
                                     ConditionVariableInit(&database.refreshed);
                             }});
}

std::span<Database> all_databases() {
    return shared ? std::span(+shared->databases, shared->count) : std::span<Database>();
}

Database *find_database(Oid oid) {
    std::span<Database> all = all_databases();
    auto found = std::ranges::find(all, oid, &Database::oid);
    return found == all.end() ? nullptr : &*found;
}

void announce_job_done() {
    if (Database *database = find_database(MyDatabaseId)) {
        pg_atomic_fetch_add_u32(&database->jobs_done, 1);
        ConditionVariableBroadcast(&database->refreshed);
    }
}

void send_timetable(std::string_view packed) {
    if (packed.empty() && !find_database(MyDatabaseId))
        return;
    worker::Parcel parcel = worker::pack(packed);
    Database *database = pg::with_spinlock(shared->mutex, [&]() -> Database * {
        Database *found = find_database(MyDatabaseId);
        found = found ? found : find_database(InvalidOid);
        found = found || shared->count == max_databases ? found : &shared->databases[shared->count++];
        if (found) {
            found->oid = MyDatabaseId;
            std::swap(found->timetable, parcel);
        }
        return found;
    });
    worker::discard(parcel);
    if (database == nullptr)
        ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                errmsg("at most %d databases can have scheduled stream tables", max_databases));
    else
        database->announce();
}

std::optional<std::string_view> take_timetable(Database &database) {
    worker::Parcel parcel = pg::with_spinlock(shared->mutex, [&] { return std::exchange(database.timetable, 0); });
    return parcel != 0 ? std::optional(worker::unpack(parcel)) : std::nullopt;
}

bool release(Database &database) {
    return pg::with_spinlock(shared->mutex,
                             [&] { return database.timetable == 0 && (database.oid = InvalidOid, true); });
}

} // namespace trickle::scheduler
