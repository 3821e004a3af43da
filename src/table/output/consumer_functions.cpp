// The SQL functions of output delta consumers. Locks go in this order: the table's refresh lock, the table, the
// consumer.
#include "feed/identity.hpp"
#include "audit/audit.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/snapshots.hpp"
#include "table/arguments.hpp"
#include "table/output/consumer.hpp"
#include "table/output/contract.hpp"
#include "table/refresh/refresh.hpp"

extern "C" {
#include "utils/uuid.h"
}

using namespace trickle;
using namespace trickle::table;

namespace {

constexpr std::size_t max_name_length = 255;
constexpr int max_consumers = 1000;

/// Another role's consumer is as good as none, so that an id tells a stranger nothing.
std::optional<Consumer> find_own(Datum id, Snapshot snapshot = nullptr) {
    std::optional<Consumer> consumer = find_consumer(id, snapshot);
    return consumer && get_rel_name(consumer->table) && pg::owns(RelationRelationId, consumer->table) ? consumer
                                                                                                      : std::nullopt;
}

Consumer get_own(Datum id, Snapshot snapshot = nullptr) {
    std::optional<Consumer> consumer = find_own(id, snapshot);
    if (!consumer)
        ereport(ERROR, errcode(pg::no_such_consumer), errmsg("output delta consumer does not exist"),
                errhint("trickle.output_delta_consumer_status() lists those of the tables that you own."));
    return *consumer;
}

Consumer lock_own(Datum id) {
    LockRelationOid(get_own(id).table, AccessShareLock);
    lock_consumer(id);
    return get_own(id);
}

[[noreturn]] void refuse_standing(const Consumer &consumer, Standing standing) {
    ereport(ERROR,
            errcode(standing.state == ConsumerState::Invalidated ? pg::consumer_invalidated : pg::wrong_consumer_state),
            errmsg("output delta consumer \"%s\" is %s", consumer.name, standing.name()),
            standing.reason ? errdetail("The reason is %s.", standing.reason) : 0,
            errhint("%s", !standing.can_resnapshot                  ? "Drop it, and register it again."
                          : standing.state == ConsumerState::Paused ? "Set its state to ACTIVE."
                                                                    : "Call trickle.begin_output_delta_resnapshot()."));
    pg_unreachable();
}

void require_token(int64 token, int64 first, int64 last) {
    if (token < first || token > last)
        ereport(ERROR, errcode(pg::invalid_batch_token), errmsg("batch token " INT64_FORMAT " is out of range", token),
                first <= last ? errdetail("It must be from " INT64_FORMAT " to " INT64_FORMAT ".", first, last)
                              : errdetail("The consumer has acknowledged every batch."),
                errhint("Use a token that trickle.output_delta_batches() has returned."));
}

/// Raises unless the table's rows, as this transaction reads them, are and stay those of the head of its log.
void require_baseline(Oid table) {
    if (!pg::is_locked(pg::Lock::Baseline, table, ExclusiveLock))
        ereport(ERROR, errcode(pg::baseline_not_locked),
                errmsg("stream table \"%s\" is not held still by this transaction", get_rel_name(table)),
                errhint("Call trickle.refresh_graph_strict() or trickle.begin_output_delta_resnapshot() first, in the "
                        "same transaction."));
    require_latest_refresh(table);
}

/// Where a consumer's cursor was when this transaction first listed its batches.
struct Listing {
    pg_uuid_t consumer;
    int64 cursor;
};
pg::Vector<Listing> listings;

const Listing *find_listing(const Consumer &consumer) {
    const Listing *found = std::ranges::find_if(listings, [&](const Listing &listing) {
        return memcmp(&listing.consumer, DatumGetPointer(consumer.id), UUID_LEN) == 0;
    });
    return found == listings.end() ? nullptr : found;
}

void note_listing(const Consumer &consumer) {
    if (listings.empty()) {
        static MemoryContextCallback forget = {[](void *) { listings = {}; }};
        MemoryContextRegisterResetCallback(TopTransactionContext, &forget);
    }
    if (!find_listing(consumer))
        pg::in_context(TopTransactionContext, [&] {
            listings.push_back({*DatumGetUUIDP(consumer.id), consumer.cursor.token});
        });
}

/// Two transactions that have each applied a batch must not both commit.
void require_unmoved_since_listing(const Consumer &consumer) {
    if (const Listing *listing = find_listing(consumer); listing && listing->cursor != consumer.cursor.token)
        ereport(ERROR, errcode(pg::invalid_batch_token),
                errmsg("another transaction has acknowledged batches that this one has listed"),
                errhint("Roll back, and list the batches again."));
}

void move_cursor(Consumer &consumer, LogPosition position) {
    consumer.stored = {ConsumerState::Active};
    consumer.cursor = position;
    consumer.bound_to = 0;
    consumer.resnapshot_token.reset();
    store_consumer(consumer);
    trim_log(consumer.table);
}

/// It gives up its place once this transaction has committed.
void reset(Consumer &consumer, const char *reason) {
    if (consumer.stored.has_cursor()) {
        consumer.discarded_through = get_log(consumer.table).head.token;
        feed::count_reseed(consumer.number, reason);
    }
    if (consumer.keeps_place())
        consumer.bound_to = U64FromFullTransactionId(GetTopFullTransactionId());
    consumer.stored = {ConsumerState::ResnapshotRequired, reason};
    consumer.resnapshot_token.reset();
}

pg::Vector<pg::NullableValue> registration_of(const Consumer &consumer, Snapshot snapshot) {
    Standing standing = standing_of(consumer, snapshot);
    Oid view = get_log(consumer.table, snapshot).delta_relation;
    return {consumer.id,
            consumer.table,
            CStringGetTextDatum(consumer.name),
            get_rel_name(view) ? pg::NullableValue(view) : std::nullopt,
            Int64GetDatum(consumer.cursor.token),
            consumer.contract_digest,
            Int16GetDatum(row_identity_version),
            CStringGetTextDatum(standing.name()),
            pg::text_or_null(standing.reason)};
}

/// One snapshot for the consumer and the log, whatever others commit meanwhile.
template <class Work>
auto at_latest(Work work) {
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    auto result = work(snapshot);
    UnregisterSnapshot(snapshot);
    return result;
}

Standing latest_standing(const Consumer &consumer, int64 through = INT64_MAX) {
    return at_latest([&](Snapshot snapshot) { return standing_of(consumer, snapshot, through); });
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_register_output_delta_consumer) {
    enum { stream_table, consumer_name, expected_contract_digest, start_position };
    require_writable("register_output_delta_consumer()");
    Arguments arguments(fcinfo);
    Oid table = arguments.own_stream_table(stream_table);
    const char *name = arguments.string(consumer_name);
    if (*name == '\0' || strlen(name) > max_name_length)
        arguments.refuse(consumer_name, "it is empty or too long", psprintf("Use 1 to %zu bytes.", max_name_length));
    bool starts_current = arguments.keyword(start_position, std::array{"RESNAPSHOT_REQUIRED", "CURRENT"}) == 1;
    lock_table(table);
    require_external(get_definition(table));
    Contract contract = contract_of(compile(table));
    require_digest(arguments.get(expected_contract_digest), contract.digest,
                   psprintf("stream table \"%s\"", get_rel_name(table)));

    pg::Vector<Consumer> others = consumers_of(table);
    const Consumer *same = std::ranges::find_if(others, [&](const Consumer &c) { return strcmp(c.name, name) == 0; });
    if (same != others.end() &&
        (same->starts_current != starts_current || !is_same_digest(same->contract_digest, contract.digest)))
        ereport(ERROR, errcode(pg::consumer_exists),
                errmsg("output delta consumer \"%s\" exists, with other arguments", name),
                errhint("Drop it first, or choose another name."));
    Datum id = same != others.end() ? same->id : OidFunctionCall0(F_GEN_RANDOM_UUID);
    if (same == others.end()) {
        if (others.size() >= max_consumers)
            ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                    errmsg("a stream table can have at most %d output delta consumers", max_consumers),
                    errhint("Drop those that are not in use."));
        if (State state = get_state(table); starts_current && (state.refresh_count > 0 || state.is_restored))
            ereport(ERROR, errcode(pg::not_pristine),
                    errmsg("a consumer cannot start at CURRENT, because stream table \"%s\" has been refreshed",
                           get_rel_name(table)),
                    errhint("Start at RESNAPSHOT_REQUIRED, and read the table whole."));
        audit::record(fcinfo, 2);
        Standing standing = starts_current ? Standing{ConsumerState::Active}
                                           : Standing{ConsumerState::ResnapshotRequired, "INITIAL_BASELINE_REQUIRED"};
        add_consumer({id, table, name, GetUserId(), starts_current, feed::Identity::present(), contract.digest,
                      contract.generation, standing, get_log(table).head});
    }
    return pg::result_row(
        fcinfo, at_latest([&](Snapshot snapshot) { return registration_of(get_own(id, snapshot), snapshot); }).span());
}

TRICKLE_SQL_FUNCTION(trickle_output_delta_batches) {
    enum { consumer_id, through_token };
    Arguments arguments(fcinfo);
    InitMaterializedSRF(fcinfo, 0);
    // That of the statement, under which it reads the delta relation too.
    Snapshot snapshot = GetActiveSnapshot();
    Consumer consumer = get_own(arguments.get(consumer_id), snapshot);
    int64 head = get_log(consumer.table, snapshot).head.token;
    int64 through = arguments.has(through_token) ? PG_GETARG_INT64(through_token) : head;
    if (Standing standing = standing_of(consumer, snapshot, through); !standing.has_cursor())
        refuse_standing(consumer, standing);
    require_token(through, 0, head);
    note_listing(consumer);
    for (int64 token = consumer.cursor.token + 1; token <= through; token++)
        if (std::optional<OutputBatch> batch = find_batch(consumer.table, token, snapshot))
            pg::return_row(fcinfo, {Int64GetDatum(token), Int64GetDatum(batch->refresh_id),
                                    Int64GetDatum(batch->graph_refresh_id),
                                    CStringGetTextDatum(batch->is_exact ? "EXACT" : "FULL_INVALIDATION"),
                                    Int64GetDatum(batch->rows.inserted + batch->rows.deleted),
                                    Int64GetDatum(batch->rows.inserted), Int64GetDatum(batch->rows.deleted),
                                    consumer.contract_digest, Int16GetDatum(row_identity_version),
                                    batch->boundary_digest, TimestampTzGetDatum(batch->created_at)});
    return 0;
}

TRICKLE_SQL_FUNCTION(trickle_ack_output_delta) {
    enum { consumer_id, through_token, disposition };
    require_writable("ack_output_delta()");
    Arguments arguments(fcinfo);
    int64 through = DatumGetInt64(arguments.get(through_token));
    bool has_reread = arguments.keyword(disposition, std::array{"APPLIED", "RESYNCHRONIZED"}) == 1;
    bool was_locked = is_consumer_locked(arguments.get(consumer_id));
    Consumer consumer = lock_own(arguments.get(consumer_id));
    if (!was_locked && !has_reread)
        require_unmoved_since_listing(consumer);
    if (Standing standing = latest_standing(consumer, through); standing.state != ConsumerState::Active)
        refuse_standing(consumer, standing);
    LogPosition position = get_log(consumer.table).head;
    if (has_reread) {
        require_baseline(consumer.table);
        require_token(through, position.token, position.token);
    } else {
        // Not the cursor's own: two transactions that have each applied the same batches must not both commit.
        require_token(through, consumer.cursor.token + 1, position.token);
        if (!find_batch(consumer.table, through, GetActiveSnapshot()))
            pg::snapshot_too_old("The batch is newer than the snapshot under which it would have been read.");
        position = consumer.cursor;
    }
    while (position.token < through) {
        std::optional<OutputBatch> batch = find_batch(consumer.table, position.token + 1);
        if (!batch || !batch->is_exact)
            ereport(ERROR, errcode(pg::batch_not_applicable),
                    errmsg("batch " INT64_FORMAT " is a FULL_INVALIDATION, and cannot have been applied",
                           position.token + 1),
                    errhint("Read the table whole, and acknowledge the latest batch as RESYNCHRONIZED."));
        position = batch->end;
    }
    move_cursor(consumer, position);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_begin_output_delta_resnapshot) {
    require_writable("begin_output_delta_resnapshot()");
    Datum id = Arguments(fcinfo).get(0);
    Oid table = get_own(id).table;
    lock_table(table);
    pg::lock(pg::Lock::Baseline, table, ExclusiveLock);
    if (IsolationUsesXactSnapshot())
        require_latest_refresh(table);
    Consumer consumer = lock_own(id);
    Standing standing = latest_standing(consumer);
    if (!standing.can_resnapshot)
        refuse_standing(consumer, standing);

    // The token is for this head. What the consumer holds back stays until that is acknowledged, or this commits.
    LogPosition head = get_log(table).head;
    if (!consumer.keeps_place())
        consumer.cursor = head;
    reset(consumer, standing.reason ? standing.reason : "ADMIN_RESET");
    consumer.discarded_through = head.token;
    consumer.bound_to = U64FromFullTransactionId(GetTopFullTransactionId());
    consumer.resnapshot_token = OidFunctionCall0(F_GEN_RANDOM_UUID);
    store_consumer(consumer);
    return pg::result_row(fcinfo, {table, Int64GetDatum(head.token), consumer.resnapshot_token});
}

TRICKLE_SQL_FUNCTION(trickle_ack_output_delta_resnapshot) {
    enum { consumer_id, resnapshot_token };
    require_writable("ack_output_delta_resnapshot()");
    Arguments arguments(fcinfo);
    Consumer consumer = lock_own(arguments.get(consumer_id));
    Datum token = arguments.get(resnapshot_token);
    if (!consumer.resnapshot_token || !consumer.is_bound_to_this_transaction() ||
        !DatumGetBool(DirectFunctionCall2(uuid_eq, token, *consumer.resnapshot_token)))
        ereport(
            ERROR, errcode(pg::invalid_resnapshot_token), errmsg("resnapshot token is not valid"),
            errhint("A token serves once, in the transaction that called trickle.begin_output_delta_resnapshot()."));
    if (Standing standing = latest_standing(consumer); !standing.can_resnapshot)
        refuse_standing(consumer, standing);
    // Otherwise there would be no telling whether the rows were read before that refresh or after it.
    LogPosition head = get_log(consumer.table).head;
    if (head.token != consumer.discarded_through)
        ereport(ERROR, errcode(pg::invalid_resnapshot_token),
                errmsg("stream table \"%s\" was refreshed during the resnapshot", get_rel_name(consumer.table)),
                errhint("Refresh before you begin the resnapshot, or after you have acknowledged it."));
    require_baseline(consumer.table);
    move_cursor(consumer, head);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_set_output_delta_consumer_state) {
    enum { consumer_id, state };
    require_writable("set_output_delta_consumer_state()");
    audit::record(fcinfo);
    Arguments arguments(fcinfo);
    auto wanted = static_cast<ConsumerState>(arguments.keyword(state, std::span(state_names, 3)));
    Consumer consumer = lock_own(arguments.get(consumer_id));
    if (wanted == ConsumerState::ResnapshotRequired) {
        reset(consumer, consumer.stored.has_cursor() ? "ADMIN_RESET" : consumer.stored.reason);
    } else if (Standing standing = latest_standing(consumer); standing.has_cursor()) {
        consumer.stored = {wanted};
    } else {
        refuse_standing(consumer, standing);
    }
    store_consumer(consumer);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_set_output_delta_limits) {
    enum { stream_table, advisory_bytes, hard_bytes };
    require_writable("set_output_delta_limits()");
    audit::record(fcinfo);
    Arguments arguments(fcinfo);
    Oid table = arguments.own_stream_table(stream_table);
    lock_table(table);
    OutputLog log = get_log(table);
    log.hard_bytes = arguments.has(hard_bytes) ? PG_GETARG_INT64(hard_bytes) : OutputLog::default_hard_bytes;
    log.advisory_bytes = arguments.has(advisory_bytes) ? PG_GETARG_INT64(advisory_bytes) : log.hard_bytes / 2;
    if (log.hard_bytes <= 0)
        arguments.refuse(hard_bytes, "it is not positive", "Pass NULL for the default, 1 GB.");
    if (log.advisory_bytes < 0 || log.advisory_bytes > log.hard_bytes)
        arguments.refuse(advisory_bytes, "it is negative or above the hard limit", "Pass NULL for half of that.");
    store_log(log);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_drop_output_delta_consumer) {
    enum { consumer_id, if_exists };
    require_writable("drop_output_delta_consumer()");
    Arguments arguments(fcinfo);
    auto is_skipped = [&] { return arguments.flag(if_exists) && !find_own(arguments.get(consumer_id)); };
    if (!is_skipped())
        lock_table(get_own(arguments.get(consumer_id)).table);
    if (!is_skipped()) {
        audit::record(fcinfo);
        remove_consumer(get_own(arguments.get(consumer_id)));
    }
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_output_delta_consumer_status) {
    InitMaterializedSRF(fcinfo, 0);
    pg::push_statement_snapshot();
    Snapshot snapshot = GetActiveSnapshot();
    for (const Consumer &consumer : all_consumers(snapshot)) {
        if (!find_own(consumer.id))
            continue;
        LogPosition head = get_log(consumer.table, snapshot).head;
        LogPosition cursor = consumer.stored.has_cursor() ? consumer.cursor : head;
        std::optional<OutputBatch> oldest = find_batch(consumer.table, cursor.token + 1, snapshot);
        pg::Vector<pg::NullableValue> row = registration_of(consumer, snapshot);
        row.append(std::initializer_list<pg::NullableValue>{
            Int64GetDatum(consumer.discarded_through), Int64GetDatum(head.token - cursor.token),
            Int64GetDatum(head.rows - cursor.rows), Int64GetDatum(head.bytes - cursor.bytes),
            IntervalPGetDatum(pg::make<Interval>(oldest ? GetCurrentTimestamp() - oldest->created_at : 0, 0, 0))});
        pg::return_row(fcinfo, row.span());
    }
    PopActiveSnapshot();
    return 0;
}
