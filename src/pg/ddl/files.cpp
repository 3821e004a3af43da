#include "pg/ddl/files.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/session/roles.hpp"

extern "C" {
#include "access/multixact.h"
#include "catalog/heap.h"
#include "catalog/index.h"
#include "commands/cluster.h"
#include "utils/ruleutils.h"
}

namespace trickle::pg {

namespace {

/// CREATE INDEX as the server gives it, but with no name, and on `table`.
const char *index_statement(Oid index, Oid table) {
    const auto &form = form_of<FormData_pg_index>(SearchSysCacheCopy1(INDEXRELID, index));
    const char *create = form.indisunique ? "CREATE UNIQUE INDEX" : "CREATE INDEX";
    std::string_view whole = pg_get_indexdef_string(index);
    std::string_view head =
        psprintf("%s %s ON %s", create, quote_identifier(get_rel_name(index)), qualified_name(form.indrelid));
    if (!whole.starts_with(head))
        elog(ERROR, "unexpected definition of index %u", index);
    return psprintf("%s ON %s%s", create, qualified_name(table), whole.data() + head.size());
}

void exchange_index_files(Oid a, Oid b) {
    Relation catalog = table_open(RelationRelationId, RowExclusiveLock);
    HeapTuple rows[] = {SearchSysCacheCopy1(RELOID, a), SearchSysCacheCopy1(RELOID, b)};
    auto *first = reinterpret_cast<Form_pg_class>(GETSTRUCT(rows[0]));
    auto *second = reinterpret_cast<Form_pg_class>(GETSTRUCT(rows[1]));
    std::swap(first->relfilenode, second->relfilenode);
    std::swap(first->relpages, second->relpages);
    std::swap(first->reltuples, second->reltuples);
    for (HeapTuple row : rows)
        CatalogTupleUpdate(catalog, &row->t_self, row);
    table_close(catalog, RowExclusiveLock);
    CommandCounterIncrement();
}

void require_same_columns(Oid table, Oid from) {
    auto is_same = [](Form_pg_attribute own, Form_pg_attribute other) {
        return own->attnum == other->attnum && ColumnType::of(own) == ColumnType::of(other) &&
               own->attnotnull <= other->attnotnull;
    };
    if (!std::ranges::equal(live_columns(table), live_columns(from), is_same))
        ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                errmsg("the columns of \"%s\" are not those that its new rows were built for", get_rel_name(table)),
                errhint("Try again."));
}

} // namespace

Vector<Oid> indexes_of(Oid table) {
    Relation relation = table_open(table, AccessShareLock);
    Vector<Oid> indexes = oids(RelationGetIndexList(relation));
    table_close(relation, NoLock);
    return indexes;
}

void copy_index(Oid index, Oid to) {
    run_sql("%s", index_statement(index, to));
}

void give_empty_files(Oid table) {
    Oid empty = make_new_heap(table, get_rel_tablespace(table), HEAP_TABLE_AM_OID, RELPERSISTENCE_PERMANENT,
                              AccessExclusiveLock);
    finish_heap_swap(table, empty, false, false, true, true, RecentXmin, ReadNextMultiXactId(),
                     RELPERSISTENCE_PERMANENT);
    CommandCounterIncrement();
}

void take_files(Oid table, Oid from) {
    require_same_columns(table, from);
    Vector<Oid> twins = indexes_of(from), taken;
    for (Oid index : indexes_of(table)) {
        std::string_view wanted = index_statement(index, table);
        const Oid *twin = std::ranges::find(twins, wanted, [&](Oid other) { return index_statement(other, table); });
        if (twin == twins.end())
            continue;
        LockRelationOid(taken.push_back(index), AccessExclusiveLock);
        exchange_index_files(index, *twin);
        twins.erase(static_cast<int>(twin - twins.begin()));
    }
    RemoveStatistics(table, 0);
    CommandCounterIncrement();
    CopyStatistics(from, table);

    // The server builds every index that it sees.
    auto show_taken = [&](bool is_shown) {
        for (Oid index : taken)
            set_catalog_column(IndexRelationId, INDEXRELID, index, Anum_pg_index_indislive, BoolGetDatum(is_shown));
        CacheInvalidateRelcacheByRelid(table);
        CommandCounterIncrement();
    };
    show_taken(false);
    FormData_pg_class built = form_of<FormData_pg_class>(SearchSysCacheCopy1(RELOID, from));
    finish_heap_swap(table, from, false, false, true, true, built.relfrozenxid, built.relminmxid,
                     RELPERSISTENCE_PERMANENT);
    CommandCounterIncrement();
    show_taken(true);
}

} // namespace trickle::pg
