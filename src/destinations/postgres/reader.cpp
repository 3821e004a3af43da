#include "destinations/postgres/reader.hpp"

#include "destinations/postgres/statement.hpp"

#include <algorithm>

namespace trickle::destination::postgres {

Reader::Reader(const Host &host, Client &client, std::uint32_t target, const std::string &name)
    : host_(host), client_(client), target_(target) {
    if (oid_of(client, name).empty())
        return;
    tables_.resize(target);
    tables_.push_back(Table::describe(client, name, host.targets()[target]));
}

void Reader::report(const std::string &rest, const Parameters &parameters, bool has_keys_only) {
    const TrickleTarget &target = host_.targets()[target_];
    std::string columns;
    for (std::size_t i = 0; i < target.column_count; i++)
        append(columns, has_keys_only && !is_of_key(target, i) ? "NULL" : "t." + table().columns[i].name);
    client_.send("DECLARE trickle_scan NO SCROLL CURSOR FOR SELECT " + columns + rest, parameters);
    std::vector<TrickleText> values(target.column_count);
    for (Result rows(nullptr); (rows = client_.run("FETCH 500 FROM trickle_scan")).rows() > 0;)
        for (int row = 0; row < rows.rows(); row++) {
            for (int column = 0; TrickleText & value : values)
                value = rows.value(row, column++);
            host_.found({.values = values.data()});
        }
    client_.run("COMMIT");
}

void Reader::scan() {
    if (tables_.empty())
        return;
    client_.begin();
    client_.send("SET LOCAL enable_seqscan = on");
    report(" FROM " + table().rows + " AS t");
}

void Reader::look_up(std::span<const TrickleRecord> keys) {
    if (tables_.empty())
        return;
    Statement deletion(host_.targets(), tables_);
    for (const TrickleRecord &key : keys)
        deletion.add(key, false);
    try {
        for (const auto &[rest, parameters] : deletion.searches()) {
            client_.begin();
            report(rest, parameters);
        }
    } catch (const ServerError &error) {
        // No row has a key that its column's type refuses, so the others are tried without it.
        if (!error.is_of_data())
            throw;
        client_.run("ROLLBACK");
        if (std::size_t half = keys.size() / 2; half > 0) {
            look_up(keys.first(half));
            look_up(keys.subspan(half));
        }
    }
}

/// It takes the same blocks of every partition, and begins again if a rewrite has moved their rows.
std::string Reader::list_keys(const std::string &cursor) {
    if (tables_.empty())
        return "";
    constexpr long long piece_blocks = 128;
    long long first = cursor.empty() ? 0 : std::stoll(cursor);
    Result files = client_.run(R"(SELECT pg_catalog.sum(pg_catalog.pg_relation_filenode(relid)::bigint),
            pg_catalog.count(*) FILTER (WHERE pg_catalog.pg_relation_size(relid) > $2::text::bigint
                * pg_catalog.current_setting('block_size')::bigint)
        FROM (SELECT $1::text::regclass UNION SELECT relid FROM pg_catalog.pg_partition_tree($1::text::regclass))
            AS t (relid))",
                               {table().name, std::to_string(first)});
    std::string mark = " " + files.text(0, 0);
    if (!cursor.empty() && !cursor.ends_with(mark))
        return "0" + mark;
    long long partitions = std::stoll(files.text(0, 1));
    if (partitions == 0)
        return "";
    std::string end = std::to_string(first + std::max(piece_blocks / partitions, 1LL));
    client_.begin();
    report(" FROM " + table().rows + " AS t WHERE t.ctid >= '(" + std::to_string(first) + ",0)' AND t.ctid < '(" + end +
               ",0)'",
           {}, true);
    return end + mark;
}

} // namespace trickle::destination::postgres
