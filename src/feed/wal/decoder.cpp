// A database's decoder: it owns the slot, keeps one decoding context open on it, and moves what that yields into the
// buffers. It also switches the sources that are waiting for it, and drops the slot when there are none.
#include "feed/consumers/janitor.hpp"
#include "feed/capture/layout.hpp"
#include "feed/capture/method.hpp"
#include "feed/wal/plugin.hpp"
#include "feed/wal/slot.hpp"
#include "feed/wal/slot_cap.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/session/roles.hpp"
#include "feed/promotion.hpp"
#include "feed/wal/shutdown.hpp"

#pragma GCC visibility push(default)
extern "C" {
#include "access/xlogutils.h"
#include "replication/decode.h"
#include "replication/logical.h"
#include "replication/origin.h"
#include "storage/procarray.h"
}
#pragma GCC visibility pop

namespace trickle::feed {

namespace {

constexpr core::Microseconds poll_period = 50 * core::millisecond;
constexpr core::Microseconds review_period = core::second;
constexpr Size max_spooled_bytes = Size{4} * 1024 * 1024;
/// Far more than recording a position writes, or an idle database would never come to rest.
constexpr XLogRecPtr wal_worth_releasing = XLogRecPtr{64} * 1024;

XLogReaderRoutine wal_reader = {read_local_xlog_page, wal_segment_open, wal_segment_close};

/// The caches hold the catalogs of the past while decoding, and those of the present otherwise.
template <class Work>
void in_the_present(Work work) {
    flush_server_caches();
    work();
    flush_server_caches();
}

class Decoder {
  public:
    /// Returns false if it is no longer needed, or has to start afresh.
    bool step(bool is_awaited);
    bool has_retired() const { return has_retired_; }
    /// For one that has done nothing yet, as the server shuts down. If that takes too long, the slot is kept.
    void hand_over();

  private:
    bool retire_if_unused();
    bool resume_slot();
    bool have_running_transactions_ended();
    bool decode_some(bool is_awaited);
    void create_slot();
    void start_decoding();
    void decode_record();
    bool decode_through(XLogRecPtr limit);
    bool is_worth_recording() const;
    bool is_current() const;
    bool store();
    void confirm();
    bool review();

    bool has_retired_ = false;
    /// While it has no slot: the first transaction that it need not wait for.
    TransactionId first_unawaited_ = InvalidTransactionId;
    XLogRecPtr earlier_end_ = InvalidXLogRecPtr;
    core::Microseconds review_at_ = 0;
    Sightings *sightings_ = nullptr;
    LogicalDecodingContext *context_ = nullptr;
    SlotRecord record_ = {};
    core::Microseconds stored_at_ = 0;

    /// A stored position, which the slot may be told once the WAL is on disk up to `commit_end`. The standbys must
    /// have that too, or a copy of the slot there would be ahead of their record.
    struct Unconfirmed {
        XLogRecPtr position;
        XLogRecPtr commit_end;
    };
    pg::Vector<Unconfirmed> unconfirmed_;
};

bool Decoder::retire_if_unused() {
    bool is_unused = false;
    pg::in_transaction([&] {
        pg::hold_any_version();
        // Whoever holds the lock is about to commit a use.
        is_unused = !is_wal_wanted() && pg::try_lock(pg::Lock::Slot, InvalidOid, ExclusiveLock) && !is_wal_wanted();
        if (!is_unused)
            return;
        if (MyReplicationSlot)
            ReplicationSlotRelease();
        drop_slot();
        if (pg::is_installed())
            remove_slot_record();
    });
    return has_retired_ = is_unused;
}

/// If there is no slot to go on from, drops what is left of one and returns false.
bool Decoder::resume_slot() {
    pg::in_transaction([&] {
        CheckLogicalDecodingRequirements();
        bool is_installed = pg::hold_any_version();
        if (is_installed && find_sound_slot())
            pg::acquire_slot(slot_name());
        // Look again, now that nobody else can move it.
        if (std::optional<SlotRecord> sound = MyReplicationSlot ? find_sound_slot() : std::nullopt) {
            record_ = *sound;
            return;
        }
        if (MyReplicationSlot)
            ReplicationSlotRelease();
        if (is_installed && find_slot_record())
            ereport(WARNING, errmsg("replication slot \"%s\" is lost, and is being made anew", slot_name()),
                    errdetail("The stream tables that depended on it will be rebuilt."));
        drop_slot();
    });
    return MyReplicationSlot != nullptr;
}

/// A new slot would wait for the transactions that are running now, and hold back the WAL meanwhile. This holds
/// nothing, since one of them may be creating the extension, or go on to drop it.
bool Decoder::have_running_transactions_ended() {
    bool is_over = !TransactionIdPrecedes(GetOldestActiveTransactionId(), first_unawaited_);
    pg::in_transaction([&] { is_over = is_over && pg::is_installed(); });
    return is_over;
}

void Decoder::create_slot() {
    pg::in_transaction([&] {
        pg::create_ephemeral_slot(slot_name());
        LogicalDecodingContext *first = CreateInitDecodingContext(plugin_name, NIL, false, InvalidXLogRecPtr,
                                                                  &wal_reader, nullptr, nullptr, nullptr);
        DecodingContextFindStartpoint(first);
        record_.origin = record_.stored_through = first->slot->data.confirmed_flush;
        FreeDecodingContext(first);
        ReplicationSlotPersist();
        pg::wait_point("slot_created");
        if (!pg::hold_any_version())
            return;
        remove_slot_record();
        store_slot_record(record_);
    });
}

/// Outside a transaction, starting a context would hide this process's later ones from everyone's snapshots.
void Decoder::start_decoding() {
    pg::in_transaction([&] {
        // It skips the transactions that committed before the stored position, though the slot may replay them.
        context_ = pg::in_context(TopMemoryContext, [&] {
            return CreateDecodingContext(record_.stored_through, NIL, false, &wal_reader, nullptr, nullptr, nullptr);
        });
    });
    XLogBeginRead(context_->reader, context_->slot->data.restart_lsn);
    flush_server_caches();
}

void Decoder::decode_record() {
    CHECK_FOR_INTERRUPTS();
    char *problem = nullptr;
    if (XLogReadRecord(context_->reader, &problem) == nullptr)
        ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED), errmsg("could not read the WAL: %s", problem ? problem : ""));
    LogicalDecodingProcessRecord(context_, context_->reader);
    worker::show_progress();
}

/// Returns whether to go on.
bool Decoder::decode_through(XLogRecPtr limit) {
    XLogFlush(limit);
    while (context_->reader->EndRecPtr < limit) {
        decode_record();
        if (sightings_->spooled_bytes > max_spooled_bytes && !store())
            return false;
    }
    return (sightings_->spooled_bytes == 0 && !is_worth_recording()) || store();
}

/// The slot must move on while the captured tables are quiet, or it would hold back the WAL of all the others.
bool Decoder::is_worth_recording() const {
    XLogRecPtr read = context_->reader->EndRecPtr;
    if (read <= record_.stored_through || pg::now() - stored_at_ < review_period)
        return false;
    const ReplicationSlot &slot = *context_->slot;
    bool can_release = slot.candidate_restart_valid != InvalidXLogRecPtr &&
                       slot.candidate_restart_lsn > slot.data.restart_lsn + wal_worth_releasing;
    return sightings_->any_commit || can_release || read > record_.stored_through + wal_worth_releasing;
}

/// False once the slot has been given up, or the extension dropped, even if it has been created again.
bool Decoder::is_current() const {
    std::optional<SlotRecord> record = pg::hold_any_version() ? find_slot_record() : std::nullopt;
    return record && record->origin == record_.origin;
}

/// Returns whether to go on. The commit need not wait for the disk: a refresh that relies on it commits after it.
bool Decoder::store() {
    bool goes_on = false;
    record_.stored_through = context_->reader->EndRecPtr;
    in_the_present([&] {
        pg::in_transaction([&] {
            if (!(goes_on = is_current()))
                return;
            // A mark by which the plug-in skips these writes when it comes to them.
            replorigin_session_origin = DoNotReplicateId;
            store_spool();
            store_slot_record(record_);
            pg::wait_point("decoder_stored");
        });
        replorigin_session_origin = InvalidRepOriginId;
    });
    if (!goes_on)
        return false;
    pg::in_context(TopMemoryContext, [&] { unconfirmed_.push_back({record_.stored_through, XactLastCommitEnd}); });
    *sightings_ = {.catalog_change = sightings_->catalog_change};
    stored_at_ = pg::now();
    confirm();
    return true;
}

void Decoder::confirm() {
    XLogRecPtr position = InvalidXLogRecPtr;
    XLogRecPtr safe = unconfirmed_.empty() ? InvalidXLogRecPtr : std::min(GetFlushRecPtr(nullptr), wal_on_standbys());
    for (; !unconfirmed_.empty() && unconfirmed_[0].commit_end <= safe; unconfirmed_.erase(0))
        position = unconfirmed_[0].position;
    if (position == InvalidXLogRecPtr)
        return;
    pg::wait_point("decoder_confirming");
    LogicalConfirmReceivedLocation(position);
}

/// Returns whether to go on.
bool Decoder::review() {
    if (retire_if_unused())
        return false;
    bool goes_on = false;
    pg::Vector<Oid> waiting;
    MemoryContext context = pg::make_context("trickle review");
    pg::in_transaction([&] {
        goes_on = is_current();
        for (const Source &source : goes_on ? all_sources() : pg::Vector<Source>())
            if (source.wants_wal && source.method == Method::Trigger && held_wal() <= slot_cap(max_retention))
                pg::in_context(context, [&] { waiting.push_back(source.relation); });
    });
    pg::in_context(context, [&] {
        for (Oid relation : waiting)
            finish_switch_to_wal(relation, record_.origin);
    });
    MemoryContextDelete(context);
    return goes_on;
}

/// Returns whether to go on.
bool Decoder::decode_some(bool is_awaited) {
    // What is not on disk yet is left for a round, by when its writer has usually paid for the flush.
    XLogRecPtr end = end_of_wal(), earlier = std::exchange(earlier_end_, end);
    if (!decode_through(is_awaited || GetFlushRecPtr(nullptr) >= end ? end : earlier))
        return false;
    worker::publish({record_.origin, context_->reader->EndRecPtr});
    confirm();
    bool goes_on = true;
    if (std::exchange(sightings_->catalog_change, false) || pg::now() >= review_at_) {
        in_the_present([&] { goes_on = review(); });
        review_at_ = pg::now() + review_period;
    }
    return goes_on;
}

void Decoder::hand_over() {
    constexpr XLogRecPtr stride = XLogRecPtr{16} << 20;
    core::Microseconds deadline = pg::now() + 20 * core::second;
    bool goes_on = false;
    pg::in_transaction([&] {
        sightings_ = pg::in_context(TopMemoryContext, [&] { return &start_spool(); });
        goes_on = pg::hold_extension() && lock_wal_sources();
    });
    if (!goes_on || !resume_slot())
        return;
    start_decoding();
    for (XLogRecPtr end = end_of_wal(); context_->reader->EndRecPtr < end;)
        if (pg::now() > deadline || !decode_through(std::min(end, context_->reader->EndRecPtr + stride)))
            return;
    flush_server_caches();
    pg::in_transaction([&] {
        if (!(goes_on = is_current() && lock_wal_sources()))
            return;
        XLogRecPtr end = end_of_wal();
        XLogFlush(end);
        flush_server_caches();
        // The subtransactions in which it decodes leave another resource owner current.
        ResourceOwner owner = CurrentResourceOwner;
        while (context_->reader->EndRecPtr < end)
            decode_record();
        CurrentResourceOwner = owner;
        flush_server_caches();
        store_spool();
        leave_to_triggers(record_.origin);
    });
    ReplicationSlotRelease();
    if (goes_on)
        pg::in_transaction(drop_slot);
}

/// It starts afresh, since the process may have been stopped anywhere. An error only ends it sooner.
void at_exit(int, Datum) {
    if (MyReplicationSlot == nullptr || !is_server_stopping())
        return;
    LWLockReleaseAll();
    AbortOutOfAnyTransaction();
    TeardownHistoricSnapshot(true);
    replorigin_session_origin = InvalidRepOriginId;
    flush_server_caches();
    if (MyReplicationSlot)
        ReplicationSlotRelease();
    MemoryContextSwitchTo(TopMemoryContext);
    pg::make<Decoder>()->hand_over();
}

bool Decoder::step(bool is_awaited) {
    if (context_)
        return decode_some(is_awaited);
    if (retire_if_unused())
        return false;
    if (sightings_ == nullptr) {
        if (static bool is_registered = false; !std::exchange(is_registered, true))
            before_shmem_exit(at_exit, 0);
        SetConfigOption("temp_file_limit", "-1", PGC_SUSET, PGC_S_OVERRIDE);
        // That list says what replication clients may load. This process loads only the library that it is part of.
        if (GetConfigOption("output_plugin_libraries", true, false))
            SetConfigOption("output_plugin_libraries", plugin_name, PGC_SUSET, PGC_S_OVERRIDE);
        pg::in_transaction([&] { sightings_ = pg::in_context(TopMemoryContext, [&] { return &start_spool(); }); });
        first_unawaited_ = resume_slot() ? InvalidTransactionId : ReadNextTransactionId();
    }
    if (TransactionIdIsValid(first_unawaited_)) {
        if (!have_running_transactions_ended())
            return true;
        create_slot();
    }
    start_decoding();
    return decode_some(is_awaited);
}

/// Any other error, a lack of memory or disk included, may come again at the same place in the WAL, while the slot held
/// back all that follows. A codec's does too, but an operator can mend that, and the cap bounds the wait.
bool may_pass(const ErrorData *error) {
    int category = ERRCODE_TO_CATEGORY(error->sqlerrcode);
    return category == ERRCODE_OPERATOR_INTERVENTION || error->sqlerrcode == ERRCODE_OBJECT_IN_USE ||
           error->sqlerrcode == pg::codec_failed || pg::is_busy(error);
}

worker::Round decode(const worker::Run &run) {
    auto &own = run.state<Decoder>();
    // The reader of the WAL allocates as it goes, and keeps that.
    MemoryContextSwitchTo(run.context);
    bool goes_on = false;
    if (ErrorData *error = pg::catch_error([&] { goes_on = own.step(run.is_awaited); })) {
        LWLockReleaseAll();
        TeardownHistoricSnapshot(true);
        flush_server_caches();
        error->elevel = LOG;
        ThrowErrorData(error);
        if (!may_pass(error))
            pg::in_transaction([] {
                if (pg::is_installed())
                    remove_slot_record();
            });
    }
    // The pool starts another.
    if (!goes_on && !own.has_retired())
        proc_exit(0);
    return goes_on ? worker::Round::after(poll_period) : worker::Round{};
}

/// A slot that nobody reads holds back the WAL, so each gets a decoder, if only to be dropped by it. One that holds
/// back too much gets a janitor.
core::Microseconds watch_slots() {
    static core::Microseconds next_look = 0;
    if (!can_decode())
        return worker::never;
    if (pg::now() < next_look)
        return next_look;
    for (const OwnSlot &slot : own_slots())
        if (worker::Task own(decoding, InvalidOid, slot.database); !own.status().exists)
            own.summon();
        else if (slot.held_wal > slot_cap(max_retention))
            worker::Task(janitor, InvalidOid, slot.database).summon();
    return next_look = pg::now() + core::second;
}

} // namespace

const worker::Kind decoding = {.name = "decoder",
                               .run = decode,
                               .affinity = core::Affinity::Exclusive,
                               .survey =
                                   [] {
                                       if (can_decode() && is_wal_wanted())
                                           decoder.summon();
                                   },
                               .supervise = watch_slots,
                               .lock_timeout = "0"};

} // namespace trickle::feed
