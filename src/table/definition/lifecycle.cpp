#include "table/definition/lifecycle.hpp"

#include "feed/consumers/consumer.hpp"
#include "feed/consumers/subscribe.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/snapshots.hpp"
#include "pgq/analyze.hpp"
#include "plan/dependencies/relations.hpp"
#include "table/definition/columns.hpp"
#include "table/output/consumer.hpp"
#include "table/output/contract.hpp"
#include "table/definition/restore.hpp"
#include "table/immediate/immediate.hpp"
#include "table/refresh/refresh.hpp"
#include "table/definition/rule.hpp"
#include "table/refresh/storage.hpp"
#include "table/refresh/upstream.hpp"
#include "table/refresh/shared.hpp"

extern "C" {
#include "catalog/pg_am.h"
#include "catalog/pg_publication.h"
#include "commands/tablecmds.h"
}

namespace trickle::table {

namespace {

void check_mode(const Compiled &compiled) {
    require_mode(compiled);
    const plan::Stage *stage = compiled.circuit().recompute_stage();
    if (stage && compiled.definition.mode == RefreshMode::Auto)
        ereport(NOTICE,
                errmsg("stream table \"%s\" needs FULL refreshes, because of %s",
                       get_rel_name(compiled.definition.table), stage->recompute.cause),
                errhint("trickle.explain_stream_table() shows which part of the query is recomputed."));
}

/// Makes the stored definition take effect. With `fill`, the table is filled if what it holds no longer serves.
void establish(const Definition &definition, bool fill, const char *reason_to_refill) {
    refuse_cycle(definition.table);
    const Compiled &compiled = compile(definition.table);
    check_mode(compiled);
    State state = get_state(definition.table);
    if (!fill) {
        subscribe_to_sources(compiled);
        leave_old_sources(compiled);
        drop_old_key(compiled, state);
        add_key(compiled, state);
        state.is_polled = compiled.circuit().is_polled();
        store_state(state);
    } else if (reason_to_refill || compiled.reason_to_reinitialize(state)) {
        Request request{definition.table};
        request.demand = {Action::Reinitialize, reason_to_refill ? reason_to_refill : "its options were changed"};
        refresh(request);
    }
}

} // namespace

Query *analyze_query(const char *sql) {
    Query *query = pgq::analyze(sql).query;
    if (query == nullptr)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table's query must be a single SELECT"),
                errhint("Pass one SELECT, TABLE or VALUES statement, without INTO."));
    // The server would refuse to store some of what this refuses, with less to say about it.
    plan::refuse_unless_read_only(query);
    return query;
}

Oid create(RangeVar *name, Query *query, Definition definition, bool initialize) {
    if (isAnyTempNamespace(RangeVarGetCreationNamespace(name)))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table cannot be temporary"),
                errhint("Create it in a permanent schema."));
    // Room on each page lets most updates stay on it, and so leave the indexes alone.
    Oid table = pg::create_table(name, column_definitions(query), GetUserId(),
                                 list_make1(pg::storage_option("fillfactor", "80")));
    follow_query(table, query, definition, initialize);
    return table;
}

void follow_query(Oid table, Query *query, Definition definition, bool initialize) {
    pg::set_full_replica_identity(table);
    definition.table = table;
    definition.settings = current_settings();
    definition.settings.append(plan::session_settings_for(query));
    store_definition(definition);
    store_rule(table, query);
    guard(table);
    store_state({table});
    establish(definition, initialize, "first fill");
    note_contract(table);
}

void alter(Definition definition, Query *query) {
    Definition old = get_definition(definition.table);
    pg::Vector<Oid> filled = query ? filled_tables() : pg::Vector<Oid>();
    // A name with no value is one that a dump has withheld.
    definition.settings.keep_if([&](const char *setting) { return !query || strchr(setting, '='); });
    for (const char *setting : query ? plan::session_settings_for(query) : pg::Vector<const char *>())
        if (!definition.setting(pnstrdup(setting, strcspn(setting, "="))))
            definition.settings.push_back(setting);
    bool is_filled = get_state(definition.table).data_snapshot || get_state(definition.table).is_restored;
    auto is_same = [](const char *a, const char *b) { return strcmp(a, b) == 0; };
    bool changes_contract =
        query || definition.mode != old.mode || !std::ranges::equal(definition.key.span(), old.key.span(), is_same);
    if (changes_contract)
        refuse_if_consumed(definition.table, "be given another query, key or refresh mode");
    store_definition(definition);
    bool is_maintained = definition.mode == RefreshMode::Immediate && !definition.is_suspended;
    if (!is_maintained)
        discharge(definition.table);
    if (query) {
        store_rule(definition.table, query);
        refuse_cycle(definition.table);
        fit_columns(definition, query, Naming::AsInQuery);
    }
    if (changes_contract) {
        establish(definition, is_filled, query ? "its query was changed" : nullptr);
        note_contract(definition.table);
    }
    refill(filled.span());
    // Writers take over from a table that is up to date.
    if (is_maintained && is_filled && (old.mode != definition.mode || old.is_suspended)) {
        Request request{definition.table, Upstream::Joined};
        refresh(request);
    }
}

void refill(std::span<const Oid> tables) {
    for (Oid table : tables)
        if (std::optional<State> state = find_state(table); state && !state->data_snapshot) {
            Request request{table};
            request.demand = {Action::Reinitialize, "the type of a column was changed"};
            refresh(request);
        }
}

void require_mode(const Compiled &compiled) {
    const plan::Stage *stage = compiled.circuit().recompute_stage();
    if (stage && compiled.definition.must_be_incremental())
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot refresh this query differentially, because of %s", stage->recompute.cause),
                errhint("Use refresh mode AUTO, which recomputes that part of the query."));
}

void repair(Oid table, Initiator initiator) {
    lock_with_upstream(table);
    const Query *query = stored_query(table);
    pg::Vector<Oid> filled;
    if (initiator == Initiator::Manual && !has_query_columns(table, query)) {
        filled = filled_tables();
        fit_columns(get_definition(table), query, Naming::AsInQuery);
    }
    // Its fill is for its coordinator to ask for.
    if (get_definition(table).is_external) {
        mend_capture(table, true);
        return;
    }
    Request request{table, initiator == Initiator::Manual ? Upstream::All : Upstream::Scheduled, initiator};
    request.demand = {Action::Reinitialize, "repair"};
    refresh(request);
    refill(filled.span());
}

bool mend_capture(Oid table, bool is_known_broken) {
    auto is_due_for_fill = [&] {
        return is_known_broken || compile_lazily(table).reason_to_reinitialize(get_state(table));
    };
    if (!is_due_for_fill() && !compile_lazily(table).has_new_partitions(get_state(table)))
        return false;
    lock_with_upstream(table);
    refuse_cycle(table);
    if (is_due_for_fill()) {
        // Even if the cause is undone before the fill, changes may have gone unrecorded meanwhile.
        State state = get_state(table);
        state.fingerprint = 0;
        store_state(state);
        leave_old_sources(compile(table));
    }
    subscribe_to_sources(compile(table));
    return true;
}

void forget(Oid table) {
    discharge(table);
    forget_consumers(table);
    stop_sharing(table);
    feed::remove_consumer(table);
    remove_records(table);
    remove_definition(table);
}

// A materialized view is stored as a table is, so it becomes one in place. It keeps its OID, and with that everything
// that refers to it: indexes, grants, comments, statistics, views and functions.

namespace {

void require_convertible(Relation view) {
    const char *name = RelationGetRelationName(view);
    if (view->rd_rel->relkind != RELKIND_MATVIEW)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("\"%s\" is not a materialized view", name),
                errhint(find_definition(RelationGetRelid(view))
                            ? "It is a stream table already."
                            : "To follow any other query, call trickle.create_stream_table()."));
    if (view->rd_rel->relam != HEAP_TABLE_AM_OID)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot convert materialized view \"%s\", whose access method is not heap", name),
                errhint("Change that with ALTER MATERIALIZED VIEW ... SET ACCESS METHOD heap."));
    if (OidIsValid(getExtensionOfObject(RelationRelationId, RelationGetRelid(view))))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot convert materialized view \"%s\", which belongs to an extension", name),
                errhint("Call trickle.create_stream_table() with its query and another name."));
    CheckTableNotInUse(view, "convert_materialized_view()");
}

/// The first fill replaces the rows that the transaction sees, so it must see just those that there are.
void require_rows_in_sight(Relation view) {
    Snapshot own = GetTransactionSnapshot(), latest = GetLatestSnapshot();
    TableScanDesc scan = table_beginscan(view, SnapshotAny, 0, nullptr);
    for (HeapTuple row; (row = heap_getnext(scan, ForwardScanDirection)) != nullptr;) {
        Buffer page = reinterpret_cast<HeapScanDesc>(scan)->rs_cbuf;
        LockBuffer(page, BUFFER_LOCK_SHARE);
        bool is_same = HeapTupleSatisfiesVisibility(row, own, page) == HeapTupleSatisfiesVisibility(row, latest, page);
        LockBuffer(page, BUFFER_LOCK_UNLOCK);
        if (!is_same)
            pg::snapshot_too_old("The materialized view was refreshed after this transaction began.");
    }
    table_endscan(scan);
}

Relation open_convertible(Oid view, LOCKMODE mode) {
    Relation relation = try_relation_open(view, mode);
    if (relation == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE), errmsg("materialized view with OID %u does not exist", view));
    pg::require_owner(view);
    require_convertible(relation);
    return relation;
}

pg::Vector<pg::RelationLock> locks_to_convert(Oid view) {
    pg::Vector<pg::RelationLock> locks = {{view, AccessExclusiveLock}};
    Relation relation = open_convertible(view, AccessShareLock);
    Oid owner = relation->rd_rel->relowner;
    relation_close(relation, NoLock);
    pg::Vector<Oid> upstream;
    for (Oid source : plan::relations_read(plan::expand_views(view_query(view))))
        if (find_definition(source)) {
            if (pg_class_aclcheck(source, owner, ACL_SELECT) == ACLCHECK_OK)
                upstream.push_back(source);
        } else if ((get_rel_relkind(source) == RELKIND_PARTITIONED_TABLE || !plan::capture_obstacle(source)) &&
                   pg_class_aclcheck(source, owner, ACL_TRIGGER) == ACLCHECK_OK) {
            locks.push_back({source, ShareRowExclusiveLock});
        }
    for (Oid table : subscribed_closure(upstream.span()))
        locks.push_back({table, ExclusiveLock, pg::Lock::Refresh});
    return locks;
}

/// One application writes to a source and then reads the view, and another does the reverse. Neither may deadlock.
void lock_with_sources(Oid view) {
    pg::Vector<pg::RelationLock> locks;
    if (ErrorData *error = pg::peek([&] { locks = locks_to_convert(view); }))
        ReThrowError(error);
    pg::lock_together(locks.span());
}

/// The view's columns may have been renamed. The text of a set operation has the names in its first arm.
void name_outputs(Query *query, std::span<const Form_pg_attribute> columns) {
    check_stack_depth();
    for (TargetEntry *entry : pg::each<TargetEntry>(query->targetList))
        if (!entry->resjunk)
            entry->resname = pstrdup(NameStr(columns[entry->resno - 1]->attname));
    Node *arm = query->setOperations;
    while (arm && IsA(arm, SetOperationStmt))
        arm = castNode(SetOperationStmt, arm)->larg;
    if (arm)
        name_outputs(rt_fetch(castNode(RangeTblRef, arm)->rtindex, query->rtable)->subquery, columns);
}

void warn_if_published(Oid view) {
    List *publications = list_concat(GetSchemaPublications(get_rel_namespace(view)), GetAllTablesPublications());
    if (publications != NIL)
        ereport(WARNING,
                errmsg("publication \"%s\" now includes \"%s\"",
                       get_publication_name(linitial_oid(publications), false), get_rel_name(view)),
                errhint("Give each subscriber a table of that name, or it will stop."));
}

} // namespace

void convert(Oid view, const Definition &definition) {
    pg::require_owner(view);
    lock_with_sources(view);
    Relation relation = open_convertible(view, AccessExclusiveLock);
    if (IsolationUsesXactSnapshot())
        require_rows_in_sight(relation);
    Query *query = view_query(view);
    name_outputs(query, pg::live_columns(relation).span());
    relation_close(relation, NoLock);

    plan::refuse_unless_read_only(query);
    drop_view_rule(view);
    pg::make_plain_table(view);
    follow_query(view, query, definition, true);
    warn_if_published(view);
}

} // namespace trickle::table
