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

} // namespace

bool is_of_key(const TrickleTarget &target, std::size_t column) {
    return std::count(target.key, target.key + target.key_count, column) > 0;
}

std::string column_list(const Table &table) {
    std::string list;
    for (const Table::Column &column : table.columns)
        if (!column.is_generated)
            append(list, column.name);
    return list;
}

bool needs_move(const Table &table, const TrickleTarget &target) {
    return table.has_actions && !target.key_may_be_null &&
           std::none_of(target.key, target.key + target.key_count,
                        [&](std::int32_t column) { return table.columns[column].is_identity; });
}

std::string Steps::add(const std::string &sql, bool is_ordered) {
    std::string name = "s" + std::to_string(count_++);
    append(steps_, name + " AS (" + sql + ")");
    if (is_ordered)
        append(order_, "(SELECT pg_catalog.count(*) FROM " + name + ")");
    return name;
}

void Upsert::add_insert(Steps &steps, const std::string &condition) const {
    // An action fires at the end of the statement, and would take the new holder's rows for those of the old one.
    for (const std::vector<std::size_t> &reference : table.references) {
        std::string is_same;
        for (std::size_t column : reference)
            append(is_same, "t." + table.columns[column].name + " = r.c" + std::to_string(column), " AND ");
        steps.add(std::string("SELECT FROM ")
                      .append(table.rows)
                      .append(" AS t, ")
                      .append(source)
                      .append(" WHERE ")
                      .append(is_same)
                      .append(" AND CASE WHEN ")
                      .append(is_same)
                      .append(" AND (")
                      .append(match)
                      .append(") IS NOT TRUE THEN ")
                      .append(failing_with("a value that a foreign key with an action refers to passes to another row"))
                      .append(" END"),
                  true);
    }
    std::string values;
    for (std::size_t i = 0; i < table.columns.size(); i++)
        if (!table.columns[i].is_generated)
            append(values, "r.c" + std::to_string(i));
    steps.add("INSERT INTO " + table.name + " (" + column_list(table) + ") OVERRIDING SYSTEM VALUE SELECT " + values +
                  " FROM " + source + condition,
              false);
}

void Upsert::add_to(Steps &steps, std::optional<std::size_t> count) const {
    std::string assignments, old_values, new_values, same_identity = "true";
    for (std::size_t i = 0; i < table.columns.size(); i++) {
        const Table::Column &column = table.columns[i];
        std::string value = "r.c" + std::to_string(i);
        if (column.is_generated || (is_of_key(target, i) && !moves))
            continue;
        if (column.is_identity) {
            append(same_identity, "t." + column.name + " = " + value, " AND ");
        } else {
            append(assignments, column.name + " = " + value);
            append(old_values, "t." + column.name);
            append(new_values, value);
        }
    }
    // Only a new row can have another identity. Where deleting the old one would do harm, the cast fails instead.
    if (same_identity != "true")
        steps.add("DELETE FROM " + table.rows + " AS t USING " + source + " WHERE " + match + " AND CASE WHEN " +
                      match + " AND (" + same_identity + ") IS NOT TRUE THEN " +
                      (table.has_actions ? failing_with("an identity column cannot change under ON DELETE") : "true") +
                      " END RETURNING 1",
                  true);
    std::string is_there = " WHERE " + match + " AND " + same_identity;
    std::string update = "UPDATE " + table.rows + " AS t SET " + assignments + " FROM " + source + is_there;
    if (spares_equal && !assignments.empty())
        steps.add(update + " AND ROW(" + old_values + ")::text <> ROW(" + new_values + ")::text RETURNING 1", true);
    if (spares_equal || assignments.empty())
        return add_insert(steps, " WHERE NOT EXISTS (SELECT FROM " + table.rows + " AS t" + is_there + ")");
    std::string updated = steps.add(update + " RETURNING r.n", true);
    add_insert(steps, " WHERE (SELECT pg_catalog.count(*) FROM " + updated + ") <> " +
                          std::to_string(count.value_or(0)) + " AND r.n NOT IN (SELECT n FROM " + updated + ")");
}

void Statement::add_move(const TrickleRecord &old_key, const TrickleRecord &row) {
    groups_[{Action::Move, row.target}].push_back(row.values);
    old_keys_[{Action::Move, row.target}].push_back(old_key.values);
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

/// A subquery r whose columns are c0, c1 and so on, and the row's number n. A key that moves is k0 and so on.
std::string Statement::source_of(const Kind &kind, const Rows &rows, Parameters &parameters) const {
    std::string columns = "pg_catalog.generate_series(1, " + std::to_string(rows.size()) + ") AS n";
    for (std::size_t i = 0; const Table::Column &column : tables_[kind.target].columns) {
        if (kind.action != Action::Delete || is_of_key(targets_[kind.target], i)) {
            parameters.push_back(text_array(rows, i));
            append(columns, "pg_catalog.unnest($" + std::to_string(parameters.size()) +
                                "::text[])::" + column.base_type + " AS c" + std::to_string(i));
        }
        if (kind.action == Action::Move && is_of_key(targets_[kind.target], i)) {
            parameters.push_back(text_array(old_keys_.at(kind), i));
            append(columns, "pg_catalog.unnest($" + std::to_string(parameters.size()) +
                                "::text[])::" + column.base_type + " AS k" + std::to_string(i));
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
                   (std::ranges::count(kind.nulls, column) > 0
                        ? " IS NULL"
                        : (kind.action == Action::Move ? " = r.k" : " = r.c") + std::to_string(column)),
               " AND ");
    return condition;
}

std::vector<std::pair<std::string, Parameters>> Statement::searches() const {
    std::vector<std::pair<std::string, Parameters>> all;
    for (const auto &[kind, rows] : groups_) {
        auto &[sql, parameters] = all.emplace_back();
        sql = " FROM " + tables_[kind.target].rows + " AS t, " + source_of(kind, rows, parameters) + " WHERE " +
              condition_of(kind);
    }
    return all;
}

void Statement::send(Client &client) const {
    Parameters parameters;
    Steps steps;
    for (const auto &[kind, rows] : groups_) {
        const Table &table = tables_[kind.target];
        if (kind.action == Action::Truncate) {
            steps.add("DELETE FROM " + table.rows, false);
            continue;
        }
        Upsert upsert{table, targets_[kind.target], source_of(kind, rows, parameters), condition_of(kind),
                      kind.action == Action::Move};
        if (kind.action == Action::Delete)
            steps.add("DELETE FROM " + table.rows + " AS t USING " + upsert.source + " WHERE " + upsert.match +
                          " RETURNING 1",
                      true);
        else
            kind.action == Action::Insert ? upsert.add_insert(steps) : upsert.add_to(steps, rows.size());
    }
    if (!groups_.empty())
        client.send(steps.sql(), parameters);
}

} // namespace trickle::destination::postgres
