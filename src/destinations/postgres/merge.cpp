#include "destinations/postgres/merge.hpp"

#include <algorithm>

namespace trickle::destination::postgres {

namespace {

std::string rows_as_source(const Table &table, const std::string &from) {
    // With a constant for n, the planner would raise the errors that name a row.
    std::string columns = "ctid AS n";
    for (std::size_t i = 0; i < table.columns.size(); i++)
        append(columns, table.columns[i].name + " AS c" + std::to_string(i));
    return "(SELECT " + columns + " FROM " + from + ") AS r";
}

/// Keys with nulls are compared as text, which can be hashed.
std::string has_key_of_source(const Table &table, const TrickleTarget &target) {
    std::string own, other;
    for (std::int32_t column : std::span(target.key, target.key_count)) {
        append(own, "t." + table.columns[column].name);
        append(other, "r.c" + std::to_string(column));
    }
    return own.empty()              ? "true"
           : target.key_may_be_null ? "ROW(" + own + ")::text = ROW(" + other + ")::text"
                                    : "(" + own + ") = (" + other + ")";
}

} // namespace

std::string merge(std::span<const TrickleTarget> targets, std::span<const Table> tables,
                  std::span<const Merge> merges) {
    Steps steps;
    for (const Merge &each : merges) {
        const Table &table = tables[each.target];
        std::string match = has_key_of_source(table, targets[each.target]),
                    remove = "DELETE FROM " + table.rows + " AS t";
        Upsert upsert{table, targets[each.target], rows_as_source(table, each.from), match, false, true};
        auto is_in = [&](const std::string &from) {
            return "EXISTS (SELECT FROM " + rows_as_source(table, from) + " WHERE " + match + ")";
        };
        // Then no row can stand in the way of another's unique value.
        if (each.deleted.empty() && !table.has_actions) {
            steps.add(remove + " RETURNING 1", true);
            upsert.add_insert(steps);
            continue;
        }
        steps.add(remove + " WHERE NOT " + is_in(each.from) +
                      (each.deleted.empty() ? "" : " AND " + is_in(each.deleted)) + " RETURNING 1",
                  true);
        upsert.add_to(steps);
    }
    return steps.sql();
}

Spools::Spools(Client &client, std::span<const TrickleTarget> targets, std::span<const Table> tables)
    : targets_(targets), tables_(tables), stand_ins_(tables.begin(), tables.end()) {
    for (std::uint32_t target = 0; target < tables.size(); target++) {
        if (!tables[target].is_linked)
            continue;
        Table &spool = stand_ins_[target];
        Merge &merge = merges_.emplace_back(Merge{target, "pg_temp.trickle_spool_" + std::to_string(target),
                                                  "pg_temp.trickle_deleted_" + std::to_string(target)});
        client.send("CREATE TEMP TABLE " + merge.from + " (LIKE " + spool.name + " INCLUDING ALL) ON COMMIT DROP");
        // The table's triggers may fill the others.
        Result all = client.run(R"(SELECT attname FROM pg_catalog.pg_attribute
            WHERE attrelid = $1::text::regclass AND attnum > 0 AND attnotnull AND attidentity = '')",
                                {merge.from});
        for (int row = 0; row < all.rows(); row++)
            if (std::string name = quoted_name(all.text(row));
                std::ranges::count(spool.columns, name, &Table::Column::name) == 0)
                client.send("ALTER TABLE " + merge.from + " DROP IF EXISTS " + name + " CASCADE");
        client.send("CREATE TEMP TABLE " + merge.deleted + " ON COMMIT DROP AS TABLE " + merge.from);
        spool.name = spool.rows = merge.from;
        spool.has_actions = spool.has_outside_actions = false;
        spool.references.clear();
    }
}

void Spools::note(Client &client, std::span<const TrickleRecord> records) {
    std::vector<Table> lists = stand_ins_;
    for (const Merge &merge : merges_) {
        lists[merge.target].name = merge.deleted;
        for (Table::Column &column : lists[merge.target].columns)
            column.is_generated = false;
    }
    Statement deletions(targets_, lists);
    for (const TrickleRecord &record : records) {
        auto merge = std::ranges::find(merges_, record.target, &Merge::target);
        if (merge == merges_.end())
            continue;
        if (&record != &records.back() && is_change_of_key(record, (&record)[1]) &&
            tables_[record.target].has_outside_actions)
            throw Refusal("a large transaction changes keys of " + tables_[record.target].name +
                          ", which would set off an action of a table that is no target");
        if (record.operation == TRICKLE_TRUNCATE)
            merge->deleted.clear();
        else if (record.operation == TRICKLE_DELETE && !merge->deleted.empty() &&
                 !(record.flags & TRICKLE_RECORD_SUPERSEDED))
            deletions.add_insert(record);
    }
    deletions.send(client);
}

void advance_sequences(Client &client, const Table &table, std::optional<std::span<const TrickleText *const>> rows) {
    for (std::size_t i = 0; i < table.columns.size(); i++) {
        if (table.columns[i].sequence.empty())
            continue;
        long long most = 0;
        for (const TrickleText *row : rows.value_or(std::span<const TrickleText *const>()))
            most = std::max(most, row[i].data ? std::strtoll(row[i].data, nullptr, 10) : 0);
        std::string value =
            rows ? std::to_string(most) : "pg_catalog.max(" + table.columns[i].name + ") FROM " + table.rows;
        client.send("SELECT pg_catalog.setval(seqrelid::regclass, most) FROM pg_catalog.pg_sequence, (SELECT " + value +
                        R"() AS m (most)
            WHERE seqrelid = $1::text::oid AND most <= seqmax
                AND most > coalesce(pg_catalog.pg_sequence_last_value(seqrelid::regclass), seqstart - 1))",
                    {table.columns[i].sequence});
    }
}

} // namespace trickle::destination::postgres
