#include "feed/consumers/ahead.hpp"

#include "feed/capture/setup.hpp"
#include "feed/consumers/janitor.hpp"
#include "pg/session/courtesy.hpp"
#include "pg/values/packing.hpp"
#include "pg/trees/nodes.hpp"

namespace trickle::feed {

namespace {

/// A job's answer if the writers could not be locked out in time. Any other means that it is over, done or not.
constexpr std::string_view busy_answer = "busy";

/// How long a job may wait for a worker.
constexpr core::Microseconds worker_patience = 5 * core::second;

/// Writers come through the parent.
pg::Vector<pg::RelationLock> writer_locks(std::span<const Interest> interests) {
    pg::Vector<pg::RelationLock> locks;
    if (interests.size() > 1)
        locks.push_back({interests[0].parent, ShareRowExclusiveLock});
    for (const Interest &interest : interests)
        locks.push_back({interest.source, ShareRowExclusiveLock});
    return locks;
}

std::string_view request_for(std::span<const Interest> interests, int lock_timeout) {
    pg::Packer request;
    request << int64{lock_timeout};
    for (const Interest &interest : interests) {
        request << int64{interest.source} << int64{interest.parent} << static_cast<int64>(interest.method)
                << int64{bms_num_members(interest.columns)};
        for (int column : pg::members(interest.columns))
            request << int64{column};
    }
    return request.bytes();
}

pg::Vector<Interest> interests_in(pg::Unpacker &request) {
    pg::Vector<Interest> interests;
    while (!request.at_end()) {
        Interest &interest = interests.push_back({static_cast<Oid>(request.number())});
        interest.parent = static_cast<Oid>(request.number());
        interest.method = static_cast<Method>(request.number());
        Bitmapset *columns = nullptr;
        for (int64 count = request.number(); count > 0; count--)
            columns = bms_add_member(columns, static_cast<int>(request.number()));
        interest.columns = columns;
    }
    return interests;
}

worker::Round run_capture(const worker::Run &run) {
    pg::Unpacker request(run.request);
    const char *lock_timeout = psprintf(INT64_FORMAT, request.number());
    pg::Vector<Interest> interests = interests_in(request);
    auto *is_locking = pg::make<bool>(false);
    pg::try_transaction([&] {
        pg::set_for_transaction("lock_timeout", lock_timeout);
        if (!pg::hold_extension() || !std::ranges::all_of(interests, [](const Interest &interest) {
                return pg::try_lock(pg::Lock::Feed, interest.source, ShareLock);
            }))
            return;
        *is_locking = true;
        for (const pg::RelationLock &lock : writer_locks(interests.span()))
            LockRelationOid(lock.relation, lock.mode);
        *is_locking = false;
        provide_capture(interests.span());
        worker::Task(janitor).summon_at_commit();
    });
    return {.answer = *is_locking ? busy_answer : "over"};
}

void abandon_capture(int, Datum) {
    worker::Task(capturing, MyProcPid).abandon();
}

/// Returns false if the tables were busy.
bool ask_worker(std::string_view request) {
    worker::Task task(capturing, MyProcPid);
    if (!task.submit(request, GetUserId(), core::Pace::Quick))
        return true;
    std::optional<worker::Task::Result> result;
    core::Microseconds deadline = pg::now() + worker_patience;
    PG_ENSURE_ERROR_CLEANUP(abandon_capture, 0);
    while (!(result = task.collect()) && (pg::now() < deadline || task.status().is_placed)) {
        WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, 100, PG_WAIT_EXTENSION);
        ResetLatch(MyLatch);
        CHECK_FOR_INTERRUPTS();
    }
    PG_END_ENSURE_ERROR_CLEANUP(abandon_capture, 0);
    if (!result)
        task.abandon();
    return !result || result->answer != busy_answer;
}

/// DDL that waits for this transaction is ahead of the worker in the queue, and only this transaction can pass it.
bool holds_up_ddl(const pg::RelationLock &lock) {
    LOCKTAG tag;
    SET_LOCKTAG_RELATION(tag, MyDatabaseId, lock.relation);
    // LockHasWaiters() cannot take a lock that was granted on the fast path.
    const LockData *all = GetLockStatusData();
    return pg::is_held(tag, AccessShareLock) &&
           std::ranges::any_of(std::span(all->locks, all->nelements), [&](const LockInstanceData &each) {
               return each.waitLockMode == AccessExclusiveLock && memcmp(&each.locktag, &tag, sizeof tag) == 0;
           });
}

/// Mending takes locks on the buffer, which this transaction may have read.
bool suits_worker(const Interest &interest) {
    std::optional<Source> source = find_source(interest.source);
    return interest.method != Method::Refresh && !interest.is_ordered &&
           (!source || (is_working(*source) && source->is_logged == should_be_logged(*source))) &&
           !CheckRelationOidLockedByMe(interest.source, RowExclusiveLock, true) &&
           !(OidIsValid(interest.parent) && CheckRelationOidLockedByMe(interest.parent, RowExclusiveLock, true));
}

} // namespace

const worker::Kind capturing = {.name = "capture", .run = run_capture};

void capture_ahead(std::span<const Interest> unmet) {
    if (!worker::has_pool() || worker::is_locked_out() || pg::is_background() || IsolationUsesXactSnapshot())
        return;
    pg::Vector<Interest> rest;
    rest.append(unmet);
    rest.keep_if(suits_worker);
    // A family at a time: a writer that has one table and wants another would make each try fail.
    while (!rest.empty()) {
        auto is_kin = [first = rest[0]](const Interest &other) {
            return other.source == first.source || (OidIsValid(first.parent) && other.parent == first.parent);
        };
        pg::Vector<Interest> family = rest.copy();
        family.keep_if(is_kin);
        rest.keep_if(std::not_fn(is_kin));
        pg::Vector<pg::RelationLock> locks = writer_locks(family.span());
        pg::try_until_free(locks.span(), [&](int lock_timeout) {
            return std::ranges::any_of(locks, holds_up_ddl) || ask_worker(request_for(family.span(), lock_timeout));
        });
    }
    AcceptInvalidationMessages();
}

} // namespace trickle::feed
