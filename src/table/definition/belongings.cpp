#include "table/definition/belongings.hpp"

#include "engine/storage/arrangement.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/ddl/events.hpp"
#include "pg/fence.hpp"
#include "table/definition/rule.hpp"
#include "table/definition/sources.hpp"
#include "table/refresh/state.hpp"

namespace trickle::table {

namespace {

// Each query gives statements. `a` has the columns, and `used` what goes with them.

constexpr const char *settings_query = R"(
    SELECT format('ALTER TABLE %s ALTER %I SET %s', target, attname, setting)
    FROM a JOIN pg_type t ON t.oid = atttypid, unnest(ARRAY[
        'STATISTICS ' || nullif(attstattarget, -1),
        '(' || array_to_string(attoptions, ', ') || ')',
        'COMPRESSION ' || CASE attcompression WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' END,
        'STORAGE ' || CASE nullif(attstorage, typstorage)
            WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' WHEN 'x' THEN 'EXTENDED' END
    ]) setting
    WHERE setting IS NOT NULL)";

constexpr const char *definitions_query = R"(
    SELECT statement
    FROM pg_index i
    JOIN pg_class r ON r.oid = indexrelid
    LEFT JOIN pg_constraint c ON (conindid, conrelid) = (indexrelid, indrelid) AND contype <> 'f',
    unnest(ARRAY[
        coalesce('ALTER TABLE ' || indrelid::regclass || ' ADD CONSTRAINT ' || quote_ident(conname) || ' '
            || pg_get_constraintdef(c.oid), pg_get_indexdef(indexrelid)),
        'COMMENT ON INDEX ' || indexrelid::regclass || ' IS ' || quote_literal(obj_description(indexrelid, 'pg_class')),
        CASE WHEN indisclustered THEN format('ALTER TABLE %s CLUSTER ON %I', indrelid::regclass, relname) END
    ]) WITH ORDINALITY s (statement, number)
    WHERE indrelid = (SELECT min(attrelid) FROM a) AND NOT indisprimary AND indexrelid NOT IN (TABLE own)
        AND (('pg_class'::regclass, indexrelid) IN (TABLE used) OR ('pg_constraint'::regclass, c.oid) IN (TABLE used))
    ORDER BY number)";

constexpr const char *notes_query = R"(
    SELECT pg_get_statisticsobjdef(objid) FROM used WHERE classid = 'pg_statistic_ext'::regclass
    UNION ALL
    SELECT format('COMMENT ON COLUMN %s.%I IS %L', target, attname, col_description(attrelid, attnum)) FROM a)";

constexpr const char *checks_query = R"(
    SELECT format('ALTER TABLE %s ALTER %I SET NOT NULL', target, attname)
    FROM a WHERE attnotnull AND NOT is_in_own_key
    UNION ALL
    SELECT format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname, pg_get_constraintdef(oid))
    FROM pg_constraint
    WHERE contype IN ('c', 'f') AND conrelid IN (SELECT attrelid FROM a) AND (tableoid, oid) IN (TABLE used)
    UNION ALL
    SELECT DISTINCT format('ALTER TABLE %s REPLICA IDENTITY USING INDEX %I', target, relname)
    FROM a JOIN pg_index ON indrelid = attrelid AND attnum = ANY (indkey) JOIN pg_class r ON r.oid = indexrelid
    WHERE indisreplident AND NOT indisprimary)";

constexpr const char *policies_query = R"(
    SELECT unnest(ARRAY[
        format('DROP POLICY %I ON %s', polname, polrelid::regclass),
        concat(format('CREATE POLICY %I ON %s AS %s FOR %s TO ', polname, polrelid::regclass, permissive, cmd),
            (SELECT string_agg(quote_ident(role), ', ') FROM unnest(roles) role),
            ' USING (' || qual || ')', ' WITH CHECK (' || with_check || ')')])
    FROM pg_policy p
    JOIN pg_policies ON policyname = polname AND format('%I.%I', schemaname, tablename) = polrelid::regclass::text
    WHERE polrelid IN (SELECT attrelid FROM a) AND (p.tableoid, p.oid) IN (TABLE used))";

pg::Vector<const char *> statements_from(const char *query, Oid table, Oid target, const Bitmapset *columns) {
    auto listed = [](const auto &numbers) {
        return pg::joined(numbers, [](int64 number) { return psprintf(INT64_FORMAT, number); });
    };
    return pg::texts_from(psprintf(
        R"(WITH a AS (
            SELECT *, %u::regclass AS target, attnum = ANY ('{%s}') AS is_in_own_key
            FROM pg_attribute WHERE attrelid = %u AND attnum = ANY ('{%s}')
        ), used AS (
            SELECT DISTINCT classid, objid
            FROM a JOIN pg_depend ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
        ), own AS (SELECT unnest('{%s}'::oid[])) %s)",
        target, listed(pg::members(find_state(table).value_or(State{}).own_key_columns)), table,
        listed(pg::members(columns)), listed(engine::hash_indexes(table)), query));
}

/// GRANT would make the owner the grantor of each, and a REVOKE would then not cascade.
void store_grants(Oid table, Belongings::Grants grants) {
    HeapTuple row = SearchSysCacheCopyAttName(table, grants.column);
    int column = Anum_pg_attribute_attacl;
    Datum list = PointerGetDatum(grants.list);
    bool is_null = false;
    Relation catalog = table_open(AttributeRelationId, RowExclusiveLock);
    CatalogTupleUpdate(catalog, &row->t_self,
                       heap_modify_tuple_by_cols(row, RelationGetDescr(catalog), 1, &column, &list, &is_null));
    table_close(catalog, RowExclusiveLock);
    Oid *roles = nullptr;
    int count = aclmembers(grants.list, &roles);
    updateAclDependencies(RelationRelationId, table, get_attnum(table, grants.column), pg::owner_of(table), 0, nullptr,
                          count, roles);
    CommandCounterIncrement();
}

} // namespace

pg::Vector<const char *> column_settings(Oid table, Oid to, const Bitmapset *columns) {
    return statements_from(settings_query, table, to, columns);
}

void run_where_possible(const pg::Vector<const char *> &statements) {
    for (const char *statement : statements) {
        ErrorData *error = pg::attempt([&] { pg::run_sql("%s", statement); });
        // An index or a constraint may go only with a column. A setting or a comment may also no longer suit.
        bool is_definition = std::string_view(statement).starts_with("CREATE") || strstr(statement, " ADD CONSTRAINT ");
        int code = error ? error->sqlerrcode : ERRCODE_UNDEFINED_COLUMN;
        if (code != ERRCODE_UNDEFINED_COLUMN &&
            (is_definition || (code != ERRCODE_UNDEFINED_TABLE && code != ERRCODE_UNDEFINED_OBJECT &&
                               code != ERRCODE_FEATURE_NOT_SUPPORTED)))
            ReThrowError(error);
    }
}

Belongings set_belongings_aside(Oid table, const Bitmapset *columns) {
    if (bms_is_empty(columns))
        return {};
    LockRelationOid(table, AccessExclusiveLock);
    Belongings belongings = {.checks = statements_from(checks_query, table, table, columns),
                             .users = pg::set_users_aside(table, columns)};
    for (const char *query : {settings_query, definitions_query, notes_query})
        belongings.statements.append(statements_from(query, table, table, columns));
    for (const char *statement : statements_from(policies_query, table, table, columns))
        if (std::string_view(statement).starts_with("DROP"))
            pg::run_sql("%s", statement);
        else
            belongings.policies.push_back(statement);
    for (int member : pg::members(columns)) {
        auto column = static_cast<AttrNumber>(member);
        bool is_null;
        Datum list =
            SysCacheGetAttr(ATTNUM, SearchSysCacheCopyAttNum(table, column), Anum_pg_attribute_attacl, &is_null);
        if (!is_null)
            belongings.grants.push_back({get_attname(table, column, false), DatumGetAclP(list)});
        for (Oid reader : tables_using(table, column)) {
            set_query_aside(reader, true);
            belongings.has_readers = true;
        }
    }
    return belongings;
}

void take_belongings_back(Oid table, const Belongings &belongings) {
    run_where_possible(belongings.statements);
    for (const char *statement : belongings.policies)
        pg::run_sql("%s", statement);
    for (Belongings::Grants grants : belongings.grants)
        store_grants(table, grants);
    pg::take_users_back(belongings.users);
    if (belongings.has_readers)
        take_queries_back();
}

void add_checks(const Definition &definition, const Checks &checks) {
    if (!checks.empty())
        run_as_table(definition, [&] { run_where_possible(checks); });
}

} // namespace trickle::table
