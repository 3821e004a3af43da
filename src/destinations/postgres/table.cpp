// A table or a column that trickle has made has a comment that says so, and what it was made as. One with any
// other comment is the user's, and is never altered.
#include "destinations/postgres/table.hpp"

#include "destinations/postgres/evolution.hpp"

#include <algorithm>
#include <map>

namespace trickle::destination::postgres {

namespace {

constexpr std::string_view mark = "Made by a trickle sync, as ";
constexpr std::size_t max_name_size = 63;

std::string marked(const std::string &what) {
    return std::string(mark) + what;
}

std::string comment_on_table(Client &client, const std::string &name) {
    return client.run("SELECT pg_catalog.obj_description($1::text::regclass, 'pg_class')", {name}).text();
}

std::string key_constraint(bool is_primary, const std::string &columns) {
    return columns.empty() ? "" : (is_primary ? "PRIMARY KEY (" : "UNIQUE (") + columns + ")";
}

/// Empty for a target with at most one row.
std::string key_constraint(const TrickleTarget &target) {
    std::string columns;
    for (std::int32_t column : std::span(target.key, target.key_count))
        append(columns, quoted_name(target.columns[column].name));
    return key_constraint(!target.key_may_be_null, columns);
}

std::string table_comment(const std::string &key) {
    return marked(key.empty() ? "a table of one row" : "a table with " + key);
}

/// The one that the table's comment names.
void drop_key(Client &client, const std::string &name, const std::string &comment) {
    Result found = client.run(R"(SELECT conname, contype = 'p', attname FROM pg_catalog.pg_constraint,
        pg_catalog.unnest(conkey) WITH ORDINALITY AS k (number, place), pg_catalog.pg_attribute
        WHERE conrelid = $1::text::regclass AND contype IN ('p', 'u') AND attrelid = conrelid AND attnum = number
        ORDER BY conname, place)",
                              {name});
    for (int row = 0, first = 0; first < found.rows(); first = row) {
        std::string columns, actions = "DROP CONSTRAINT " + quoted_name(found.text(first, 0));
        for (; row < found.rows() && found.text(row, 0) == found.text(first, 0); row++) {
            append(columns, quoted_name(found.text(row, 2)));
            append(actions, "ALTER " + quoted_name(found.text(row, 2)) + " DROP NOT NULL");
        }
        if (comment == table_comment(key_constraint(found.text(first, 1) == "t", columns)))
            client.send(std::string("ALTER TABLE ").append(name).append(" ").append(actions));
    }
}

void add_key(Client &client, const std::string &name, const TrickleTarget &target) {
    std::string key = key_constraint(target);
    if (!key.empty())
        client.send("ALTER TABLE " + name + " ADD " + key);
    client.send("ALTER TABLE " + name + " REPLICA IDENTITY " + (key.starts_with('P') ? "DEFAULT" : "FULL"));
    mark_key(client, name, target);
}

/// The rows come back at once, but those that refer to them would not.
void empty_for_alteration(Client &client, const std::string &name) {
    Result found = client.run(R"(SELECT conname FROM pg_catalog.pg_constraint WHERE confrelid = $1::text::regclass
        AND confdeltype IN ('c', 'n', 'd') AND pg_catalog.current_setting('session_replication_role') <> 'replica')",
                              {name});
    if (found.rows() > 0)
        throw Failure("foreign key " + quoted_name(found.text()) + " would change other rows when " + name +
                      " is emptied to get another key or type; drop it for that time");
    client.send("DELETE FROM " + rows_of(client, name));
}

/// Whether rows that others refer to can stay, with a null in this column until they are written again.
bool may_hold_nulls(Client &client, const std::string &name, const char *column) {
    return client
               .run(R"(SELECT FROM pg_catalog.pg_attribute
        WHERE attrelid = $1::text::regclass AND attname = $2 AND NOT attnotnull
            AND EXISTS (SELECT FROM pg_catalog.pg_constraint WHERE confrelid = attrelid)
            AND NOT EXISTS (
                SELECT FROM pg_catalog.pg_constraint WHERE conrelid = attrelid AND attnum = ANY (conkey)
                    AND contype <> 'f'
                UNION ALL SELECT FROM pg_catalog.pg_constraint WHERE confrelid = attrelid AND attnum = ANY (confkey)))",
                    {name, column})
               .rows() > 0;
}

void adapt_columns(Client &client, const std::string &name, const TrickleTarget &target, bool may_drop) {
    Result found =
        client.run(R"(SELECT attname, pg_catalog.col_description(attrelid, attnum) FROM pg_catalog.pg_attribute
        WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped)",
                   {name});
    // A change of type reaches the tables that inherit from this one, whose values have to stay.
    std::string rows = rows_of(client, name);
    bool has_heirs =
        rows != name &&
        client.run("SELECT FROM pg_catalog.pg_inherits WHERE inhparent = $1::text::regclass", {name}).rows() > 0;
    std::map<std::string, std::string> comments;
    for (int i = 0; i < found.rows(); i++)
        comments[found.text(i, 0)] = found.text(i, 1);
    for (const TrickleColumn &column : std::span(target.columns, target.column_count)) {
        auto old = comments.extract(column.name);
        if (old && (old.mapped() == marked(column.type) || !old.mapped().starts_with(mark)))
            continue;
        std::string type = type_at_destination(client, column.type);
        std::string own = quoted_name(column.name), statement = "ALTER TABLE " + name;
        bool drops_values = old && may_drop && !is_wider(std::string_view(old.mapped()).substr(mark.size()), type);
        if (drops_values && (has_heirs || !may_hold_nulls(client, name, column.name)))
            empty_for_alteration(client, name);
        if (old)
            statement.append(" ALTER ").append(own).append(" TYPE ").append(type).append(" USING ").append(
                drops_values && !has_heirs ? "NULL" : own);
        else
            statement.append(" ADD ").append(own).append(" ").append(type);
        client.send(statement);
        client.send(std::string("COMMENT ON COLUMN ")
                        .append(name)
                        .append(".")
                        .append(own)
                        .append(" IS ")
                        .append(quoted_literal(marked(column.type))));
    }
    for (const auto &[column, comment] : comments)
        if (may_drop && comment.starts_with(mark))
            client.send("ALTER TABLE " + rows + " DROP " + quoted_name(column));
}

/// `key` has the numbers of the key's columns in the table.
std::vector<std::vector<std::size_t>> references_to(Client &client, const std::string &name,
                                                    const TrickleTarget &target, const std::string &key) {
    Result found = client.run(R"(SELECT c.oid, attname FROM pg_catalog.pg_constraint AS c, pg_catalog.pg_attribute
        WHERE confrelid = $1::text::regclass AND attrelid = confrelid AND attnum = ANY (confkey)
            AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd')) AND NOT confkey @> $2::text::int2[])",
                              {name, "{" + key + "}"});
    std::span columns(target.columns, target.column_count);
    std::map<std::string, std::vector<std::size_t>> by_constraint;
    for (int row = 0; row < found.rows(); row++)
        by_constraint[found.text(row, 0)].push_back(
            std::ranges::find(columns, found.text(row, 1), &TrickleColumn::name) - columns.begin());
    std::vector<std::vector<std::size_t>> references;
    for (const auto &[constraint, list] : by_constraint)
        if (std::ranges::max(list) < columns.size() && std::ranges::count(references, list) == 0)
            references.push_back(list);
    return references;
}

} // namespace

bool is_marked(std::string_view comment) {
    return comment.starts_with(mark);
}

void mark_key(Client &client, const std::string &name, const TrickleTarget &target) {
    client.send("COMMENT ON TABLE " + name + " IS " + quoted_literal(table_comment(key_constraint(target))));
}

std::string type_at_destination(Client &client, const char *type) {
    return client.run("SELECT CASE WHEN pg_catalog.to_regtype($1) IS NULL THEN 'text' ELSE $1 END", {type}).text();
}

std::string live_name(const TrickleTarget &target) {
    if (!target.is_named)
        return target.source;
    std::string_view name = target.name;
    std::size_t dot = name.find('.');
    std::string_view schema = name.substr(0, dot == std::string_view::npos ? 0 : dot), table = name.substr(dot + 1);
    if (schema.size() > max_name_size || table.size() > max_name_size)
        throw Failure("the name of target \"" + std::string(name) + "\" is too long for a table");
    return dot == std::string_view::npos ? quoted_name(table) : quoted_name(schema) + "." + quoted_name(table);
}

std::string oid_of(Client &client, const std::string &name) {
    return client.run("SELECT pg_catalog.to_regclass($1)::oid", {name}).text();
}

std::string rows_of(Client &client, const std::string &name) {
    Result kind = client.run("SELECT relkind FROM pg_catalog.pg_class WHERE oid = $1::text::regclass", {name});
    return kind.text() == "p" ? name : "ONLY " + name;
}

Table Table::describe(Client &client, const std::string &name, const TrickleTarget &target) {
    Result found = client.run(R"(WITH RECURSIVE c AS (
            SELECT attname, attnum, atttypid AS type, attgenerated, attidentity FROM pg_catalog.pg_attribute
            WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped
            UNION ALL SELECT attname, attnum, typbasetype, attgenerated, attidentity
            FROM c JOIN pg_catalog.pg_type AS t ON t.oid = type WHERE typtype = 'd')
        SELECT attname, pg_catalog.format_type(type, -1), attgenerated <> '', attnum, attidentity = 'a', (
            SELECT pg_catalog.min(seqrelid) FROM pg_catalog.pg_sequence
            WHERE type IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) AND seqincrement > 0 AND seqrelid IN (
                SELECT pg_catalog.pg_get_serial_sequence($1, attname)::regclass::oid
                UNION ALL SELECT refobjid FROM pg_catalog.pg_attrdef AS a JOIN pg_catalog.pg_depend ON objid = a.oid
                WHERE classid = 'pg_catalog.pg_attrdef'::regclass AND adrelid = $1::text::regclass AND adnum = attnum)
                AND pg_catalog.has_sequence_privilege(seqrelid, 'UPDATE')
                AND pg_catalog.has_sequence_privilege(seqrelid, 'SELECT, USAGE'))
        FROM c JOIN pg_catalog.pg_type AS t ON t.oid = type WHERE typtype <> 'd')",
                              {name});
    std::map<std::string, int> rows;
    for (int i = 0; i < found.rows(); i++)
        rows[found.text(i, 0)] = i;
    Table table{name, rows_of(client, name)};
    for (const TrickleColumn &column : std::span(target.columns, target.column_count)) {
        auto row = rows.find(column.name);
        if (row == rows.end())
            throw Failure("table " + name + " has no column " + quoted_name(column.name));
        table.columns.push_back({quoted_name(column.name), found.text(row->second, 1),
                                 found.text(row->second, 2) == "t", found.text(row->second, 4) == "t",
                                 found.text(row->second, 5)});
    }
    std::string key;
    for (std::int32_t column : std::span(target.key, target.key_count))
        append(key, found.text(rows[target.columns[column].name], 3));
    if (!key.empty() &&
        client.run(R"(SELECT FROM pg_catalog.pg_index WHERE indrelid = $1::text::regclass AND indisunique
            AND indisvalid AND indpred IS NULL AND (indkey::int2[])[0:indnkeyatts - 1] <@ $2::text::int2[])",
                   {name, "{" + key + "}"})
                .rows() == 0)
        throw Failure("table " + name + " needs " + key_constraint(target));
    Result links =
        client.run(R"(SELECT pg_catalog.bool_or(NOT condeferrable OR (confdeltype, confupdtype) <> ('a', 'a')),
            pg_catalog.bool_or(confrelid = $1::text::regclass AND (confdeltype, confupdtype) <> ('a', 'a'))
        FROM pg_catalog.pg_constraint WHERE contype = 'f' AND $1::text::regclass IN (conrelid, confrelid)
            AND pg_catalog.current_setting('session_replication_role') <> 'replica')",
                   {name});
    table.is_linked = links.text(0, 0) == "t";
    table.has_actions = links.text(0, 1) == "t";
    if (table.has_actions)
        table.references = references_to(client, name, target, key);
    return table;
}

void prepare_table(Client &client, const std::string &name, const TrickleTarget &target, bool may_empty) {
    if (oid_of(client, name).empty()) {
        Result schema = client.run(R"(SELECT p[1] FROM pg_catalog.parse_ident($1) AS p
            WHERE p[2] IS NOT NULL AND p[1] NOT IN (SELECT nspname FROM pg_catalog.pg_namespace))",
                                   {name});
        if (schema.rows() > 0)
            client.send("CREATE SCHEMA " + quoted_name(schema.text()));
        client.send("CREATE TABLE " + name + " ()");
        adapt_columns(client, name, target, false);
        return add_key(client, name, target);
    }
    std::string comment = comment_on_table(client, name);
    if (!comment.starts_with(mark))
        return;
    bool has_other_key = may_empty && comment != table_comment(key_constraint(target));
    if (has_other_key) {
        empty_for_alteration(client, name);
        drop_key(client, name, comment);
    }
    adapt_columns(client, name, target, may_empty);
    if (has_other_key)
        add_key(client, name, target);
}

void prepare_copy(Client &client, const std::string &name, const std::string &original, const TrickleTarget &target) {
    client.send("DROP TABLE IF EXISTS " + name);
    if (!oid_of(client, original).empty()) {
        client.send("CREATE TABLE " + name + " (LIKE " + original + " INCLUDING ALL)");
        client.send("COMMENT ON TABLE " + name + " IS " + quoted_literal(comment_on_table(client, original)));
        client.send("ALTER TABLE " + name + " REPLICA IDENTITY FULL");
    }
    prepare_table(client, name, target, true);
}

} // namespace trickle::destination::postgres
