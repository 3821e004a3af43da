#include "destinations/postgres/statement.hpp"

#include <algorithm>

#include <arpa/inet.h>

namespace trickle::destination::postgres {

namespace {

void append_word(std::string &out, std::uint32_t number) {
    number = htonl(number);
    out.append(reinterpret_cast<const char *>(&number), sizeof number);
}

/// One column of the rows, as the binary form of a text[].
std::string text_array(std::span<const TrickleText *const> rows, std::size_t column) {
    constexpr std::uint32_t dimensions = 1, has_nulls = 1, text_type = 25, lower_bound = 1, null_size = -1;
    std::size_t size = 0;
    for (const TrickleText *row : rows)
        size += sizeof size + row[column].size;
    std::string out;
    out.reserve(size);
    for (std::uint32_t word : {dimensions, has_nulls, text_type, static_cast<std::uint32_t>(rows.size()), lower_bound})
        append_word(out, word);
    for (const TrickleText *row : rows) {
        append_word(out, row[column].data ? row[column].size : null_size);
        out += view(row[column]);
    }
    return out;
}

bool is_of_key(const TrickleTarget &target, std::size_t column) {
    return std::count(target.key, target.key + target.key_count, column) > 0;
}

} // namespace

std::string column_list(const Table &table) {
    std::string list;
    for (const Table::Column &column : table.columns)
        if (!column.is_generated)
            append(list, column.name);
    return list;
}

void Statement::add(const TrickleRecord &record, bool is_fresh) {
    const TrickleTarget &target = targets_[record.target];
    Kind kind{record.operation == TRICKLE_TRUNCATE ? Action::Truncate
              : record.operation == TRICKLE_DELETE ? Action::Delete
                                                   : Action::Put,
              record.target};
    for (std::int32_t column : std::span(target.key, kind.action == Action::Truncate ? 0 : target.key_count))
        if (record.values[column].data == nullptr)
            kind.nulls.push_back(column);
    // No index would refuse a second row with such a key.
    if (kind.action == Action::Put && is_fresh && kind.nulls.empty() && target.key_count > 0)
        kind.action = Action::Insert;
    groups_[std::move(kind)].push_back(record.values);
}

/// A subquery r whose columns are c0, c1 and so on, and the row's number n.
std::string Statement::source_of(const Kind &kind, const Rows &rows, Parameters &parameters) const {
    std::string columns = "pg_catalog.generate_series(1, " + std::to_string(rows.size()) + ") AS n";
    for (std::size_t i = 0; const Table::Column &column : tables_[kind.target].columns) {
        if (kind.action != Action::Delete || is_of_key(targets_[kind.target], i)) {
            parameters.push_back(text_array(rows, i));
            append(columns, "pg_catalog.unnest($" + std::to_string(parameters.size()) +
                                "::text[])::" + column.base_type + " AS c" + std::to_string(i));
        }
        i++;
    }
    return "(SELECT " + columns + ") AS r";
}

std::string Statement::condition_of(const Kind &kind) const {
    const TrickleTarget &target = targets_[kind.target];
    std::string condition = "true";
    for (std::int32_t column : std::span(target.key, target.key_count))
        append(condition,
               "t." + tables_[kind.target].columns[column].name +
                   (std::ranges::count(kind.nulls, column) > 0 ? " IS NULL" : " = r.c" + std::to_string(column)),
               " AND ");
    return condition;
}

void Statement::send(Client &client) const {
    Parameters parameters;
    // The main query reads the first steps in turn. Those that it does not read run after it.
    std::string steps, order;
    int count = 0;
    auto add_step = [&](const std::string &sql, bool is_ordered) {
        std::string name = "s" + std::to_string(count++);
        append(steps, name + " AS (" + sql + ")");
        if (is_ordered)
            append(order, "(SELECT pg_catalog.count(*) FROM " + name + ")");
        return name;
    };
    auto add_group = [&](const Kind &kind, const Rows &rows) {
        const Table &table = tables_[kind.target];
        if (kind.action == Action::Truncate)
            return add_step("DELETE FROM " + table.rows, false);
        std::string source = source_of(kind, rows, parameters), values, assignments, any_assignment;
        if (kind.action == Action::Delete)
            return add_step("DELETE FROM " + table.rows + " AS t USING " + source + " WHERE " + condition_of(kind) +
                                " RETURNING 1",
                            true);
        for (std::size_t i = 0; i < table.columns.size(); i++)
            if (std::string value = "r.c" + std::to_string(i); !table.columns[i].is_generated) {
                append(values, value);
                any_assignment = table.columns[i].name + " = " + value;
                if (!is_of_key(targets_[kind.target], i))
                    append(assignments, any_assignment);
            }
        std::string insert = "INSERT INTO " + table.name + " (" + column_list(table) +
                             ") OVERRIDING SYSTEM VALUE SELECT " + values + " FROM " + source;
        if (kind.action == Action::Insert)
            return add_step(insert, false);
        std::string updated =
            add_step("UPDATE " + table.rows + " AS t SET " + (assignments.empty() ? any_assignment : assignments) +
                         " FROM " + source + " WHERE " + condition_of(kind) + " RETURNING r.n",
                     true);
        return add_step(insert + " WHERE (SELECT pg_catalog.count(*) FROM " + updated + ") <> " +
                            std::to_string(rows.size()) + " AND r.n NOT IN (SELECT n FROM " + updated + ")",
                        false);
    };
    for (const auto &[kind, rows] : groups_)
        add_group(kind, rows);
    if (!steps.empty())
        client.send("WITH " + steps + " SELECT " + order, parameters);
}

} // namespace trickle::destination::postgres
