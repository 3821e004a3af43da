#include "live/result.hpp"

#include "pg/catalog.hpp"
#include "pg/fence.hpp"
#include "pg/packing.hpp"
#include "relay/control.hpp"

extern "C" {
#include "common/pg_prng.h"
}

namespace trickle::live {

namespace {

constexpr pg::Catalog results("live_result");
constexpr pg::Catalog results_by_identity("live_result", "live_result_by_identity");
constexpr pg::Catalog results_by_query("live_result", "live_result_by_query");
constexpr pg::Catalog result_rows("live_rows");
constexpr pg::Catalog diffs("live_diff");

Result result_from(const pg::Row &row) {
    return {.id = row.int8(0),
            .live_query = row.string(1),
            .identity = row[2],
            .scope = {row.oid(3), pg::text_array_items(row[4])},
            .parameters = pg::text_array_items(row[5]),
            .policy_version = static_cast<uint64>(row.int8(6)),
            .created_by = static_cast<uint64>(row.int8(7)),
            .head = row.int8(8),
            .oldest = row.int8(9),
            .replay_events = row.int8(10),
            .replay_bytes = row.int8(11),
            .row_count = row.int8(12),
            .bytes = row.int8(13),
            .requeries = RequeryCounts::from(row[14]),
            .access = static_cast<uint64>(row.int8(15)),
            .overflows = row.int8(16),
            .error_code = row.is_null(17) ? 0 : pg::sqlstate(row.string(17)),
            .error = row.string(18)};
}

std::string_view packed(const Rows &rows) {
    pg::Packer all;
    for (const Row &row : rows)
        all << row.key << row.data << row.rank;
    return all.bytes();
}

void store_rows(Result &result, const Rows &rows) {
    result.row_count = rows.size();
    result.bytes = size_of(rows);
    result_rows.put({Int64GetDatum(result.id)}, {Int64GetDatum(result.id), pg::varlena_datum(packed(rows))});
}

} // namespace

int64 new_id() {
    constexpr int random_bits = 11;
    static int64 last_time = 0;
    last_time = relay::next_token(last_time);
    return last_time << random_bits | pg_prng_uint32(&pg_global_prng_state) >> (32 - random_bits);
}

std::optional<Result> find_result(int64 id, Snapshot snapshot) {
    std::optional<pg::Row> row = results.find({Int64GetDatum(id)}, snapshot);
    return row ? std::optional(result_from(*row)) : std::nullopt;
}

pg::Vector<Result> results_with(Datum identity) {
    pg::Vector<Result> all;
    for (const pg::Row &row : results_by_identity.select({identity}))
        all.push_back(result_from(row));
    return all;
}

pg::Vector<int64> results_of(const char *live_query) {
    pg::Vector<int64> ids;
    for (const pg::Row &row : results_by_query.select({CStringGetTextDatum(live_query)}))
        ids.push_back(row.int8(0));
    return ids;
}

void add_result(Result &result, const Rows &rows) {
    result.id = new_id();
    result.created_by = U64FromFullTransactionId(GetTopFullTransactionId());
    result.head = result.oldest = relay::next_token(0);
    store_rows(result, rows);
    store_result(result);
}

void store_result(const Result &result) {
    results.put({Int64GetDatum(result.id)},
                {Int64GetDatum(result.id), CStringGetTextDatum(result.live_query), result.identity, result.scope.role,
                 pg::text_array(result.scope.settings.span()), pg::text_array(result.parameters.span()),
                 UInt64GetDatum(result.policy_version), UInt64GetDatum(result.created_by), Int64GetDatum(result.head),
                 Int64GetDatum(result.oldest), Int64GetDatum(result.replay_events), Int64GetDatum(result.replay_bytes),
                 Int64GetDatum(result.row_count), Int64GetDatum(result.bytes), result.requeries.datum(),
                 UInt64GetDatum(result.access), Int64GetDatum(result.overflows),
                 pg::text_or_null(result.error ? unpack_sql_state(result.error_code) : nullptr),
                 pg::text_or_null(result.error)});
}

void remove_result(int64 id) {
    for (const pg::Catalog &table : {diffs, result_rows, results})
        table.remove({Int64GetDatum(id)});
}

Rows rows_of(int64 result, Snapshot snapshot) {
    Rows rows;
    if (std::optional<pg::Row> stored = result_rows.find({Int64GetDatum(result)}, snapshot))
        for (pg::Unpacker in(pg::payload((*stored)[1])); !in.at_end();)
            rows.push_back({in.bytes(), in.bytes(), in.bytes()});
    return rows;
}

std::optional<Diff> find_diff(int64 result, int64 from_stamp, Snapshot snapshot) {
    std::optional<pg::Row> row = diffs.find({Int64GetDatum(result), Int64GetDatum(from_stamp)}, snapshot);
    if (!row)
        return std::nullopt;
    std::string_view bytes = pg::payload((*row)[3]);
    Diff diff{row->int8(2), {}, std::ssize(bytes)};
    for (pg::Unpacker in(bytes); !in.at_end();)
        diff.events.push_back(
            {static_cast<core::Edit::Kind>(in.number()), static_cast<int>(in.number()), in.bytes(), in.bytes()});
    return diff;
}

bool replace_rows(Result &result, const Rows &before, const Rows &after) {
    if (packed(before) == packed(after))
        return false;
    store_rows(result, after);
    core::Memory &memory = pg::arena();
    std::span<const core::KeyedRow> old_rows = keyed(before), new_rows = keyed(after);
    std::span<core::Edit> edits = pg::call_core([&] { return core::keyed_diff(old_rows, new_rows, memory); });
    if (edits.empty())
        return false;

    pg::Packer diff;
    for (const auto &[kind, index, number] : edits) {
        const Row &row = (kind == core::Edit::Kind::Remove ? before : after)[number];
        diff << static_cast<int64>(kind) << int64{index} << row.key << row.data;
    }
    int64 from_stamp = std::exchange(result.head, relay::next_token(result.head));
    diffs.insert({Int64GetDatum(result.id), Int64GetDatum(from_stamp), Int64GetDatum(result.head),
                  pg::varlena_datum(diff.bytes())});
    result.replay_events += std::ssize(edits);
    result.replay_bytes += std::ssize(diff.bytes());
    return true;
}

void trim_replay(Result &result, int64 kept_stamp, int64 max_events, int64 max_bytes) {
    while (result.oldest < kept_stamp && (result.replay_events > max_events || result.replay_bytes > max_bytes)) {
        Diff oldest = find_diff(result.id, result.oldest).value_or(Diff{kept_stamp});
        diffs.remove({Int64GetDatum(result.id), Int64GetDatum(result.oldest)});
        result.oldest = oldest.to_stamp;
        result.replay_events -= oldest.events.size();
        result.replay_bytes -= oldest.bytes;
    }
}

} // namespace trickle::live
