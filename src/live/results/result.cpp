#include "live/results/result.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/fence.hpp"
#include "pg/values/packing.hpp"
#include "pg/catalog/sequence.hpp"

extern "C" {
#include "common/pg_prng.h"
}

namespace trickle::live {

namespace {

struct PackedRows {
    int64 result;
    std::string_view packed;
};

struct PackedDiff {
    int64 result;
    int64 from_version;
    int64 to_version;
    std::string_view packed;
    std::optional<core::Frontier> frontier;
};

const pg::Catalog<Result> results("live_result", [](Result &row, pg::Columns &column) {
    column("id", row.id);
    column("live_query", row.live_query);
    column("identity_digest", row.identity, BYTEAOID);
    column("role_id", row.scope.role);
    column("settings", row.scope.settings);
    column("parameters", row.parameters);
    column("policy_version", row.policy_version);
    column("created_by", row.created_by);
    column("head", row.head);
    column("oldest", row.oldest);
    column("replay_events", row.replay_events);
    column("replay_bytes", row.replay_bytes);
    column("row_count", row.row_count);
    column("bytes", row.bytes);
    column("requeries", row.requeries);
    column("access_digest", row.access);
    column("overflow_count", row.overflows);
    const char *code = row.error ? unpack_sql_state(row.error_code) : nullptr;
    column("error_code", code);
    row.error_code = code ? pg::sqlstate(code) : 0;
    column("error", row.error);
    column("frontier", row.frontier);
});
const auto results_by_identity = results.by("live_result_by_identity");
const auto results_by_query = results.by("live_result_by_query");

const pg::Catalog<PackedRows> result_rows("live_rows", [](PackedRows &row, pg::Columns &column) {
    column("result_id", row.result);
    column("packed", row.packed);
});

const pg::Catalog<PackedDiff> diffs("live_diff", [](PackedDiff &row, pg::Columns &column) {
    column("result_id", row.result);
    column("from_version", row.from_version);
    column("to_version", row.to_version);
    column("packed", row.packed);
    column("frontier", row.frontier);
});

std::string_view packed(const Rows &rows) {
    pg::Packer all;
    for (const Row &row : rows)
        all << row.key << row.data << row.rank;
    return all.bytes();
}

void store_rows(Result &result, const Rows &rows) {
    result.row_count = rows.size();
    result.bytes = size_of(rows);
    result_rows.put({result.id, packed(rows)});
}

} // namespace

int64 new_id() {
    constexpr int random_bits = 11;
    static int64 last_time = 0;
    last_time = pg::next_token(last_time);
    return last_time << random_bits | pg_prng_uint32(&pg_global_prng_state) >> (32 - random_bits);
}

std::optional<Result> find_result(int64 id, Snapshot snapshot) {
    return results.find({id}, snapshot);
}

pg::Vector<Result> results_with(Datum identity) {
    return results_by_identity.select({identity});
}

pg::Vector<int64> results_of(const char *live_query) {
    pg::Vector<int64> ids;
    for (const Result &result : results_by_query.select({live_query}))
        ids.push_back(result.id);
    return ids;
}

void add_result(Result &result, const Rows &rows) {
    result.id = new_id();
    result.created_by = U64FromFullTransactionId(GetTopFullTransactionId());
    result.head = result.oldest = pg::next_token(0);
    store_rows(result, rows);
    store_result(result);
}

void store_result(const Result &result) {
    results.put(result);
}

void remove_result(int64 id) {
    diffs.remove({id});
    result_rows.remove({id});
    results.remove({id});
}

Rows rows_of(int64 result, Snapshot snapshot) {
    Rows rows;
    if (std::optional<PackedRows> stored = result_rows.find({result}, snapshot))
        for (pg::Unpacker in(stored->packed); !in.at_end();)
            rows.push_back({in.bytes(), in.bytes(), in.bytes()});
    return rows;
}

std::optional<Diff> find_diff(int64 result, int64 from_version, Snapshot snapshot) {
    std::optional<PackedDiff> row = diffs.find({result, from_version}, snapshot);
    if (!row)
        return std::nullopt;
    std::string_view bytes = row->packed;
    Diff diff{row->to_version, {}, std::ssize(bytes), row->frontier};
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
    int64 from_version = std::exchange(result.head, pg::next_token(result.head));
    diffs.insert({result.id, from_version, result.head, diff.bytes(), result.frontier});
    result.replay_events += std::ssize(edits);
    result.replay_bytes += std::ssize(diff.bytes());
    return true;
}

void trim_replay(Result &result, int64 kept_version, int64 max_events, int64 max_bytes) {
    while (result.oldest < kept_version && (result.replay_events > max_events || result.replay_bytes > max_bytes)) {
        Diff oldest = find_diff(result.id, result.oldest).value_or(Diff{kept_version});
        diffs.remove({result.id, result.oldest});
        result.oldest = oldest.to_version;
        result.replay_events -= oldest.events.size();
        result.replay_bytes -= oldest.bytes;
    }
}

} // namespace trickle::live
