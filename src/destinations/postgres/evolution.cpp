#include "destinations/postgres/evolution.hpp"
#include <set>
#include <algorithm>

namespace trickle::destination::postgres {

namespace {

/// The type, the comment, and the enum that it is or has elements of. It has no row if the column is missing.
Result find_column(Client &client, const std::string &table, const char *column) {
    return client.run(
        R"(SELECT pg_catalog.format_type(atttypid, atttypmod), pg_catalog.col_description(attrelid, attnum),
            (SELECT e.oid::regtype FROM pg_catalog.pg_type AS t, pg_catalog.pg_type AS e
            WHERE t.oid = atttypid AND e.oid IN (t.oid, t.typelem, t.typbasetype) AND e.typtype = 'e'
                AND pg_catalog.pg_has_role(e.typowner, 'USAGE'))
        FROM pg_catalog.pg_attribute WHERE attrelid = $1::text::regclass AND attname = $2::text AND NOT attisdropped)",
        {table, column});
}

/// As many as it has: a length, or a precision and a scale.
std::vector<long> modifiers_of(std::string_view type) {
    std::vector<long> numbers;
    for (std::size_t at = type.find('('); at != type.npos && type[at] != ')'; at = type.find_first_of(",)", at + 1))
        numbers.push_back(std::strtol(type.data() + at + 1, nullptr, 10));
    return numbers;
}

/// Whether the second takes every value of the first, and more.
} // namespace

bool is_wider(std::string_view old_type, std::string_view new_type) {
    constexpr std::string_view steps[][2] = {{"smallint", "integer"},
                                             {"smallint", "bigint"},
                                             {"integer", "bigint"},
                                             {"real", "double precision"},
                                             {"character varying", "text"}};
    std::string_view old_base = old_type.substr(0, old_type.find('(')),
                     new_base = new_type.substr(0, new_type.find('('));
    if (old_base != new_base || old_type.ends_with(']') || new_type.ends_with(']'))
        return !old_type.ends_with(']') &&
               std::ranges::any_of(steps, [&](const auto &step) { return step[0] == old_base && step[1] == new_type; });
    std::vector<long> before = modifiers_of(old_type), after = modifiers_of(new_type);
    if (before.empty() || before == after || (old_base != "character varying" && old_base != "numeric"))
        return false;
    return after.empty() ||
           (before.size() == 1 ? after[0] > before[0]
                               : after.back() >= before[1] && after[0] - after.back() >= before[0] - before[1]);
}

void follow_source(Client &client, const Host &host, std::uint32_t target) {
    const TrickleTarget &wanted = host.targets()[target];
    std::string table = live_name(wanted), alter = "ALTER TABLE " + table;
    if (oid_of(client, table).empty())
        return;
    bool is_own =
        is_marked(client.run("SELECT pg_catalog.obj_description($1::text::regclass, 'pg_class')", {table}).text());
    for (std::size_t i = 0; i < wanted.column_count && (is_own || host.sync.may_alter); i++) {
        const auto &[name, type] = wanted.columns[i];
        if (const char *previous = host.previous_name(target, i); previous &&
                                                                  find_column(client, table, previous).rows() > 0 &&
                                                                  find_column(client, table, name).rows() == 0) {
            client.send(alter + " RENAME " + quoted_name(previous) + " TO " + quoted_name(name));
            if (is_own)
                mark_key(client, table, wanted);
        }
        // prepare_table() sees to the rest of a table of the sync's own.
        if (Result found = find_column(client, table, name); !is_own && found.rows() == 0)
            client.send(alter + " ADD " + quoted_name(name) + " " + type_at_destination(client, type));
        else if (!is_own && is_wider(found.text(), type))
            client.send(alter + " ALTER " + quoted_name(name) + " TYPE " + type);
    }
}

bool add_labels(Client &client, const Host &host, std::uint32_t target, const std::string &name) {
    bool has_added = false;
    for (std::size_t i = 0; i < host.targets()[target].column_count; i++) {
        Result column = find_column(client, name, host.targets()[target].columns[i].name);
        if (column.rows() == 0 || column.text(0, 2).empty() || !(host.sync.may_alter || is_marked(column.text(0, 1))))
            continue;
        Result found = client.run("SELECT enumlabel FROM pg_catalog.pg_enum WHERE enumtypid = $1::text::regtype",
                                  {column.text(0, 2)});
        std::set<std::string> known;
        for (int row = 0; row < found.rows(); row++)
            known.insert(found.text(row));
        // From the last on, so that each can be put before its successor.
        std::vector<std::string> labels = host.labels(target, i);
        for (std::size_t at = labels.size(); at-- > 0;)
            if (known.insert(labels[at]).second) {
                client.send("ALTER TYPE " + column.text(0, 2) + " ADD VALUE IF NOT EXISTS " +
                            quoted_literal(labels[at]) +
                            (at + 1 < labels.size() ? " BEFORE " + quoted_literal(labels[at + 1]) : ""));
                has_added = true;
            }
    }
    return has_added;
}

} // namespace trickle::destination::postgres
