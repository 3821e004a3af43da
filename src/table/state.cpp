#include "table/state.hpp"

#include "feed/source.hpp"
#include "pg/ddl.hpp"
#include "pg/sequence.hpp"

namespace trickle::table {

namespace {

constexpr pg::Catalog states("state");
constexpr pg::Catalog arrangements("arrangement");
constexpr pg::Catalog history("history");
constexpr int history_length = 100;
constexpr const char *initiator_names[] = {"MANUAL", "SCHEDULER", "WRITER"};

template <class Value>
pg::NullableValue when(bool is_present, Value value) {
    return is_present ? pg::NullableValue(value) : std::nullopt;
}

Parts parts_from(Datum stored) {
    Parts parts;
    for (std::string_view rest = pg::payload(stored); rest.size() >= sizeof(Part); rest.remove_prefix(sizeof(Part)))
        memcpy(&parts.push_back({}), rest.data(), sizeof(Part));
    return parts;
}

} // namespace

const char *action_name(Action action) {
    constexpr const char *names[] = {"NO_DATA", "DIFFERENTIAL", "FULL", "REINITIALIZE"};
    return names[static_cast<int>(action)];
}

std::optional<State> find_state(Oid table, Snapshot snapshot) {
    std::optional<pg::Row> found = states.find({table}, snapshot);
    if (!found)
        return std::nullopt;
    const pg::Row &row = *found;
    return State{.table = table,
                 .refresh_count = row.int8(1),
                 .fingerprint = DatumGetUInt64(row[2]),
                 .own_file = row.oid(3),
                 .is_polled = DatumGetBool(row[4]),
                 .own_key_columns = pg::int2_array_members(row[5]),
                 .moment =
                     row.is_null(6) ? std::nullopt : std::optional(Moment{feed::frontier_from(row[6]), row.int8(7)}),
                 .last_refresh_at = row.is_null(8) ? std::nullopt : std::optional(row.int8(8)),
                 .last_action = row.string(9),
                 .last_reason = row.string(10),
                 .last_error = row.string(11),
                 .costs = {DatumGetFloat8(row[12]), DatumGetFloat8(row[13])},
                 .parts = parts_from(row[14]),
                 .is_restored = DatumGetBool(row[15]),
                 .home = DatumGetUInt64(row[16]),
                 .reseed_count = row.int8(17),
                 .reseed_reason = row.string(18),
                 .cursor = row.is_null(19) ? std::nullopt : std::optional(feed::frontier_from(row[19])),
                 .collation_versions = row.is_null(20) ? std::nullopt : std::optional(DatumGetUInt64(row[20]))};
}

State get_state(Oid table) {
    return find_state(table).value_or(State{table});
}

void store_state(const State &state) {
    const std::optional<Moment> &moment = state.moment;
    states.put({state.table}, {state.table,
                               Int64GetDatum(state.refresh_count),
                               UInt64GetDatum(state.fingerprint),
                               state.own_file,
                               BoolGetDatum(state.is_polled),
                               pg::int2_array(state.own_key_columns),
                               moment ? pg::NullableValue(feed::frontier_datum(moment->frontier)) : std::nullopt,
                               moment ? pg::NullableValue(moment->time) : std::nullopt,
                               state.last_refresh_at,
                               pg::text_or_null(state.last_action),
                               pg::text_or_null(state.last_reason),
                               pg::text_or_null(state.last_error),
                               Float8GetDatum(state.costs.differential_ms_per_change),
                               Float8GetDatum(state.costs.full_ms_per_source_row),
                               pg::varlena_datum({reinterpret_cast<const char *>(state.parts.begin()),
                                                  state.parts.span().size_bytes()}),
                               BoolGetDatum(state.is_restored),
                               UInt64GetDatum(state.home),
                               Int64GetDatum(state.reseed_count),
                               pg::text_or_null(state.reseed_reason),
                               state.cursor ? pg::NullableValue(feed::frontier_datum(*state.cursor)) : std::nullopt,
                               state.collation_versions});
}

pg::Vector<Oid> filled_tables() {
    pg::Vector<Oid> tables;
    for (const pg::Row &row : states.select({}))
        if (!row.is_null(6))
            tables.push_back(row.oid(0));
    return tables;
}

pg::Vector<Arrangement> arrangements_of(Oid table) {
    pg::Vector<Arrangement> found;
    // One by one, since a scan would visit every version that an old transaction keeps of them.
    while (std::optional<pg::Row> row = arrangements.find({table, Int32GetDatum(found.size() + 1)}))
        found.push_back({found.size(), row->oid(2), row->string(3), row->int8(4), row->int8(5), row->int8(6),
                         row->int8(7), row->int8(8)});
    return found;
}

void store_arrangement(Oid table, const Arrangement &arrangement) {
    Datum stage = Int32GetDatum(arrangement.stage + 1);
    arrangements.put({table, stage}, {table, stage, arrangement.relation, CStringGetTextDatum(arrangement.kind),
                                      Int64GetDatum(arrangement.generation), Int64GetDatum(arrangement.latest_refresh),
                                      Int64GetDatum(arrangement.rows), Int64GetDatum(arrangement.changes_in),
                                      Int64GetDatum(arrangement.deltas_out)});
}

void drop_arrangements(Oid table) {
    for (const Arrangement &arrangement : arrangements_of(table))
        if (arrangement.relation != table)
            pg::drop_relation(arrangement.relation);
    arrangements.remove({table});
}

int64 next_refresh_id() {
    return pg::next_in_sequence("refresh_id");
}

Datum duration_datum(const Outcome &outcome) {
    return IntervalPGetDatum(pg::make<Interval>(outcome.microseconds, 0, 0));
}

void record_outcome(State &state, Outcome &outcome, Initiator initiator, const char *error) {
    TimestampTz now = GetCurrentTimestamp();
    outcome.microseconds = now - outcome.started_at;
    outcome.refresh_id = next_refresh_id();
    state.last_error = error;
    if (error == nullptr) {
        state.last_refresh_at = now;
        state.last_action = action_name(outcome.action);
        state.last_reason = outcome.reason;
    }
    Datum slot = Int32GetDatum(static_cast<int32>(state.refresh_count++ % history_length));
    store_state(state);
    history.put({state.table, slot},
                {state.table, slot, Int64GetDatum(outcome.refresh_id), TimestampTzGetDatum(outcome.started_at),
                 duration_datum(outcome), CStringGetTextDatum(initiator_names[static_cast<int>(initiator)]),
                 pg::text_or_null(error ? nullptr : state.last_action), pg::text_or_null(outcome.reason),
                 when(!error, Int64GetDatum(outcome.changes_read)), when(!error, Int64GetDatum(outcome.rows.inserted)),
                 when(!error, Int64GetDatum(outcome.rows.deleted)), pg::text_or_null(error)});
}

void remove_records(Oid table) {
    drop_arrangements(table);
    states.remove({table});
    history.remove({table});
}

} // namespace trickle::table

/// A rebuild locks the arrangements that it drops until it commits, and a monitor must not wait for that.
TRICKLE_SQL_FUNCTION(trickle_size_unless_locked) {
    Oid relation = PG_GETARG_OID(0);
    if (!ConditionalLockRelationOid(relation, AccessShareLock))
        PG_RETURN_NULL();
    // It takes the same argument, and returns null if the relation is gone.
    Datum size = pg_total_relation_size(fcinfo);
    UnlockRelationOid(relation, AccessShareLock);
    return size;
}
