#include "table/fresh/reads.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/ddl/events.hpp"
#include "pg/session/shared_memory.hpp"
#include "table/fresh/scan.hpp"

extern "C" {
#include "catalog/pg_statistic_ext.h"
#include "utils/plancache.h"
}

namespace trickle::table {

int reads_setting = reads_as_table_says;
int stored_reads_depth = 0;

namespace {

struct ReadCounts {
    /// The database and the table. Zero while the place is free.
    pg_atomic_uint64 owner;
    pg_atomic_uint64 merged, evaluated;
    pg_atomic_uint64 backlogged_at;
};
constexpr uint64 read_count_places = 4096, max_read_count_probes = 64;
ReadCounts *read_counts = nullptr;

/// Null if the table has no place, and with `adds` if there is none to be had.
ReadCounts *counts_of(Oid table, bool adds) {
    uint64 key = uint64{MyDatabaseId} << 32 | table, first = uint64{MyDatabaseId} * 61 + table;
    for (bool claims : {false, true})
        for (uint64 i = 0; read_counts && i < max_read_count_probes && (adds || !claims); i++) {
            ReadCounts &place = read_counts[(first + i) % read_count_places];
            uint64 owner = pg_atomic_read_u64(&place.owner);
            if (owner == key ||
                (claims && owner == 0 && (pg_atomic_compare_exchange_u64(&place.owner, &owner, key) || owner == key)))
                return &place;
        }
    return nullptr;
}

Oid find_loader(Oid table) {
    Relation relation = table_open(table, AccessShareLock);
    List *all = RelationGetStatExtList(relation);
    table_close(relation, NoLock);
    Oid function = pg::find_function("trickle", "fresh_reads", {});
    for (Oid statistics : pg::oids(all)) {
        bool is_null;
        Datum stored = SysCacheGetAttr(STATEXTOID, SearchSysCacheCopy1(STATEXTOID, statistics),
                                       Anum_pg_statistic_ext_stxexprs, &is_null);
        if (!is_null && pg::any_node(stringToNode(TextDatumGetCString(stored)), [&](Node *node, int) {
                return IsA(node, FuncExpr) && castNode(FuncExpr, node)->funcid == function;
            }))
            return statistics;
    }
    return InvalidOid;
}

void restore_loaders(Node *) {
    for (const Definition &definition : all_definitions())
        if (definition.is_fresh && pg::exists(definition.table))
            fit_loader(definition);
}

} // namespace

void assign_reads_setting(int value, void *) {
    if (value != reads_setting)
        ResetPlanCache();
}

void fit_loader(const Definition &definition) {
    Oid table = definition.table, loader = find_loader(table);
    if (ObjectAddress address{StatisticExtRelationId, loader, 0}; OidIsValid(loader) && !definition.is_fresh)
        performDeletion(&address, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
    if (!OidIsValid(loader) && definition.is_fresh) {
        Oid schema = get_rel_namespace(table);
        const char *name = nullptr;
        for (int number = 0; !name || SearchSysCacheExists2(STATEXTNAMENSP, CStringGetDatum(name), schema); number++)
            name = makeObjectName(get_rel_name(table), nullptr, number == 0 ? "fresh" : psprintf("fresh%d", number));
        name = quote_qualified_identifier(get_namespace_name(schema), name);
        pg::run_as_extension_owner([&] {
            pg::run_sql("CREATE STATISTICS %s ON (trickle.fresh_reads()) FROM %s", name, pg::qualified_name(table));
        });
        loader = (CommandCounterIncrement(), find_loader(table));
    }
    // Its owner could else not restore a dump, or be dropped.
    if (definition.is_fresh &&
        pg::form_of<FormData_pg_statistic_ext>(SearchSysCacheCopy1(STATEXTOID, loader)).stxowner !=
            pg::owner_of(table)) {
        pg::set_catalog_column(StatisticExtRelationId, STATEXTOID, loader, Anum_pg_statistic_ext_stxowner,
                               pg::owner_of(table));
        changeDependencyOnOwner(StatisticExtRelationId, loader, pg::owner_of(table));
    }
    CommandCounterIncrement();
}

void count_read(Oid table, ReadPath path) {
    ReadCounts *counts = path == ReadPath::Stored ? nullptr : counts_of(table, true);
    if (counts)
        pg_atomic_fetch_add_u64(path == ReadPath::Merged ? &counts->merged : &counts->evaluated, 1);
    if (counts && path == ReadPath::Backlogged)
        pg_atomic_write_u64(&counts->backlogged_at, GetCurrentStatementStartTimestamp());
}

void forget_reads(Oid table) {
    if (ReadCounts *counts = counts_of(table, false))
        for (pg_atomic_uint64 *each : {&counts->merged, &counts->evaluated, &counts->backlogged_at, &counts->owner})
            pg_atomic_write_u64(each, 0);
}

void install_fresh_reads() {
    if (process_shared_preload_libraries_in_progress)
        pg::request_shared_area({"trickle fresh reads", [] { return read_count_places * sizeof(ReadCounts); },
                                 [](void *memory, bool) { read_counts = static_cast<ReadCounts *>(memory); }});
    install_fresh_paths();
    pg::on_ddl(pg::Event::End, {CMDTAG_DROP_STATISTICS}, restore_loaders);
}

TRICKLE_SQL_FUNCTION(trickle_read_counts) {
    ReadCounts *counts = counts_of(PG_GETARG_OID(0), false);
    auto value = [&](pg_atomic_uint64 ReadCounts::*member) {
        return counts ? pg_atomic_read_u64(&(counts->*member)) : 0;
    };
    if (read_counts == nullptr)
        PG_RETURN_NULL();
    return pg::result_row(
        fcinfo, {value(&ReadCounts::merged), value(&ReadCounts::evaluated),
                 value(&ReadCounts::backlogged_at) ? value(&ReadCounts::backlogged_at) : pg::NullableValue()});
}

/// Loading the library is all that it is for.
TRICKLE_ROW_FUNCTION(trickle_fresh_reads) {
    PG_RETURN_BOOL(fcinfo != nullptr);
}

} // namespace trickle::table
