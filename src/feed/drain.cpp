#include "feed/drain.hpp"

#include "feed/slot.hpp"
#include "pg/process.hpp"

namespace trickle::feed {

namespace {

constexpr core::Microseconds patience = 10 * core::second;
constexpr core::Microseconds restart_period = 500 * core::millisecond;
constexpr long poll_milliseconds = 20;

} // namespace

struct Posts {
    using Status = DecoderPost::Status;

    slock_t mutex;

    /// As many as there can be slots.
    std::span<DecoderPost> all() {
        return {reinterpret_cast<DecoderPost *>(reinterpret_cast<char *>(this) + MAXALIGN(sizeof(Posts))),
                static_cast<std::size_t>(max_replication_slots)};
    }

    void init() {
        SpinLockInit(&mutex);
        for (DecoderPost &post : all()) {
            pg_atomic_init_u32(&post.progress_, 0);
            ConditionVariableInit(&post.published_);
        }
    }

    /// The caller holds the mutex.
    DecoderPost *find(Oid database) {
        auto found = std::ranges::find(all(), database, [](const DecoderPost &post) { return post.status_.database; });
        return found == all().end() ? nullptr : &*found;
    }

    /// All zeros if there is no decoder.
    Status status_of(Oid database) {
        return pg::with_spinlock(mutex, [&] {
            const DecoderPost *post = find(database);
            return post ? post->status_ : Status{};
        });
    }

    /// Asks for the WAL up to `target`, and returns true once `is_over(status)`; false if the decoder stands still.
    template <class IsOver>
    bool wait(XLogRecPtr target, IsOver is_over) {
        core::Microseconds moved_at = pg::now(), started_at = 0;
        for (uint32 progress = 0;;) {
            DecoderPost *post = pg::with_spinlock(mutex, [&] {
                DecoderPost *found = find(MyDatabaseId);
                if (found)
                    found->status_.wanted = std::max(found->status_.wanted, target);
                return found;
            });
            if (post)
                ConditionVariablePrepareToSleep(&post->published_);
            Status status = status_of(MyDatabaseId);
            bool over = is_over(status);
            if (post && progress != pg_atomic_read_u32(&post->progress_)) {
                progress = pg_atomic_read_u32(&post->progress_);
                moved_at = pg::now();
            }
            if (over || pg::now() - moved_at > patience) {
                ConditionVariableCancelSleep();
                return over;
            }
            if (status.latch) {
                SetLatch(status.latch);
            } else if (pg::now() - started_at > restart_period) {
                started_at = pg::now();
                start_decoder(MyDatabaseId);
            }
            WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, poll_milliseconds, PG_WAIT_EXTENSION);
            ResetLatch(MyLatch);
            ConditionVariableCancelSleep();
            CHECK_FOR_INTERRUPTS();
        }
    }
};

namespace {

/// Null unless the library was preloaded.
Posts *posts = nullptr;

} // namespace

void request_decoder_memory() {
    pg::request_shared_area({"trickle decoders",
                             [] { return MAXALIGN(sizeof(Posts)) + sizeof(DecoderPost) * max_replication_slots; },
                             [](void *memory, bool is_new) {
                                 posts = static_cast<Posts *>(memory);
                                 if (is_new)
                                     posts->init();
                             }});
}

bool can_decode() {
    return posts != nullptr && wal_level >= WAL_LEVEL_LOGICAL && max_replication_slots > 0;
}

bool start_decoder(Oid database) {
    return posts->status_of(database).pid != 0 || pg::start_for_database("decoder", database);
}

void remind_decoder() {
    // One that cannot make its slot must not be started at every call.
    static core::Microseconds next_at = 0;
    if (!can_decode() || RecoveryInProgress() || pg::now() < next_at)
        return;
    next_at = pg::now() + patience;
    start_decoder(MyDatabaseId);
}

void stop_decoder(Oid database) {
    pid_t pid = posts ? posts->status_of(database).pid : 0;
    if (pid == 0)
        return;
    kill(pid, SIGTERM);
    // One that was waiting to connect holds no slot, and goes all the same.
    while (posts->status_of(database).pid == pid) {
        pg_usleep(core::millisecond);
        CHECK_FOR_INTERRUPTS();
    }
}

std::optional<XLogRecPtr> decoded_origin() {
    // The decoder of an extension that was dropped a moment ago may still be there.
    XLogRecPtr origin = posts->status_of(MyDatabaseId).origin;
    std::optional<SlotRecord> record = find_slot_record();
    return record && record->origin == origin ? std::optional(origin) : std::nullopt;
}

std::optional<XLogRecPtr> await_decoder() {
    posts->wait(InvalidXLogRecPtr, [](const Posts::Status &) { return decoded_origin().has_value(); });
    return decoded_origin();
}

Drain drain(const Source &source, const core::Frontier &frontier) {
    if (source.method != Method::Wal)
        return Drain::Done;
    if (!can_decode())
        return Drain::Lost;
    // While xmax stands still, transactions only ever leave the list. So these numbers identify a snapshot.
    static std::array<uint64, 3> last_drained = {};
    std::array<uint64, 3> wanted = {source.proof, frontier.xmax, frontier.running.size()};
    if (wanted == last_drained && posts->status_of(MyDatabaseId).origin == source.proof)
        return Drain::Done;

    // A commit's record is written before anyone sees the commit.
    XLogRecPtr target = end_of_wal();
    bool is_lost = false;
    bool is_over = posts->wait(target, [&](const Posts::Status &status) {
        if (status.origin == source.proof)
            return status.drained >= target;
        std::optional<SlotRecord> record = find_sound_slot();
        return is_lost = !record || record->origin != source.proof;
    });
    if (is_lost || !is_over)
        return is_lost ? Drain::Lost : Drain::Stalled;
    last_drained = wanted;
    return Drain::Done;
}

DecoderPost *DecoderPost::take(Oid database) {
    DecoderPost *taken = pg::with_spinlock(posts->mutex, [&] {
        DecoderPost *free = posts->find(database) ? nullptr : posts->find(InvalidOid);
        if (free)
            free->status_ = {.database = database, .pid = MyProcPid, .latch = MyLatch};
        return free;
    });
    // As late as can be, so that the server has released the slot by then.
    if (taken)
        on_shmem_exit([](int, Datum post) { reinterpret_cast<DecoderPost *>(DatumGetPointer(post))->leave(); },
                      PointerGetDatum(taken));
    return taken;
}

void DecoderPost::leave() {
    pg::with_spinlock(posts->mutex, [&] {
        if (status_.pid == MyProcPid)
            status_ = {};
    });
}

XLogRecPtr DecoderPost::wanted() const {
    return pg::with_spinlock(posts->mutex, [&] { return status_.wanted; });
}

void DecoderPost::publish(XLogRecPtr origin, XLogRecPtr drained) {
    pg::with_spinlock(posts->mutex, [&] {
        status_.origin = origin;
        status_.drained = drained;
    });
    ConditionVariableBroadcast(&published_);
}

} // namespace trickle::feed
