// Everything that differs between the supported server versions. Include server.hpp, not this.
#pragma once

#if PG_VERSION_NUM < 150000 || PG_VERSION_NUM >= 190000
#error "trickle supports PostgreSQL 15 to 18"
#endif

namespace trickle::pg {

/// Whether the range table of a view's stored query starts with those two entries, as that of any other rule does.
inline constexpr bool views_have_old_and_new = PG_VERSION_NUM < 160000;

#if PG_VERSION_NUM >= 160000

using WalkerCallback = tree_walker_callback;
using MutatorCallback = tree_mutator_callback;
/// The node that says which privileges a query needs on a relation.
using PermissionInfo = RTEPermissionInfo;

inline bool owns(Oid catalog, Oid object) {
    return object_ownercheck(catalog, object, GetUserId());
}
/// Says that the outer join with this range table index can make the Var null.
inline void mark_nullable(Var *var, int join) {
    var->varnullingrels = bms_make_singleton(join);
}
inline Oid file_number(Relation relation) {
    return relation->rd_locator.relNumber;
}
/// Whether this transaction has truncated or rewritten it.
inline bool has_new_file(Relation relation) {
    return relation->rd_firstRelfilelocatorSubid != InvalidSubTransactionId;
}
inline List *parse_qualified_name(const char *name) {
    return stringToQualifiedNameList(name, nullptr);
}
inline PermissionInfo *permission_info(Query *query, RangeTblEntry *entry) {
    return entry->perminfoindex ? getRTEPermissionInfo(query->rteperminfos, entry) : nullptr;
}
/// For a relation whose privileges have been checked already.
inline void require_no_permission(Query *query, RangeTblEntry *entry) {
    addRTEPermissionInfo(&query->rteperminfos, entry);
}
inline void check_permissions(List *infos) {
    List *entries = NIL;
    for (int i = 0; i < list_length(infos); i++) {
        RangeTblEntry *entry = makeNode(RangeTblEntry);
        entry->relid = list_nth_node(RTEPermissionInfo, infos, i)->relid;
        entry->perminfoindex = i + 1;
        entries = lappend(entries, entry);
    }
    ExecCheckPermissions(entries, infos, true);
}
inline void init_row_recheck(EPQState *state, EState *estate) {
    EvalPlanQualInit(state, estate, nullptr, NIL, -1, NIL);
}
/// These two raise no violation of a unique or exclusion constraint, but return the indexes that may have one.
inline List *insert_index_entries(ResultRelInfo *target, TupleTableSlot *row, EState *estate) {
    return ExecInsertIndexTuples(target, row, estate, false, true, nullptr, NIL, false);
}
inline List *update_row(ResultRelInfo *target, ItemPointer old_row, TupleTableSlot *row, EState *estate) {
    TU_UpdateIndexes indexes;
    simple_table_tuple_update(target->ri_RelationDesc, old_row, row, estate->es_snapshot, &indexes);
    if (indexes == TU_None || target->ri_NumIndices == 0)
        return NIL;
    return ExecInsertIndexTuples(target, row, estate, false, true, nullptr, NIL, indexes == TU_Summarizing);
}

#else

using WalkerCallback = bool (*)();
using MutatorCallback = Node *(*)();
using PermissionInfo = RangeTblEntry;

inline bool owns(Oid catalog, Oid object) {
    return catalog == RelationRelationId    ? pg_class_ownercheck(object, GetUserId())
           : catalog == NamespaceRelationId ? pg_namespace_ownercheck(object, GetUserId())
           : catalog == ProcedureRelationId ? pg_proc_ownercheck(object, GetUserId())
                                            : pg_database_ownercheck(object, GetUserId());
}
inline void mark_nullable(Var *, int) {}
inline Oid file_number(Relation relation) {
    return relation->rd_node.relNode;
}
inline bool has_new_file(Relation relation) {
    return relation->rd_firstRelfilenodeSubid != InvalidSubTransactionId;
}
inline List *parse_qualified_name(const char *name) {
    return stringToQualifiedNameList(name);
}
inline PermissionInfo *permission_info(Query *, RangeTblEntry *entry) {
    return entry->rtekind == RTE_RELATION ? entry : nullptr;
}
inline void require_no_permission(Query *, RangeTblEntry *) {}
inline void check_permissions(List *infos) {
    ExecCheckRTPerms(infos, true);
}
inline void init_row_recheck(EPQState *state, EState *estate) {
    EvalPlanQualInit(state, estate, nullptr, NIL, -1);
}
inline List *insert_index_entries(ResultRelInfo *target, TupleTableSlot *row, EState *estate) {
    return ExecInsertIndexTuples(target, row, estate, false, true, nullptr, NIL);
}
inline List *update_row(ResultRelInfo *target, ItemPointer old_row, TupleTableSlot *row, EState *estate) {
    bool indexes;
    simple_table_tuple_update(target->ri_RelationDesc, old_row, row, estate->es_snapshot, &indexes);
    return indexes && target->ri_NumIndices > 0 ? insert_index_entries(target, row, estate) : NIL;
}

#endif

inline bool is_held(const LOCKTAG &tag, LOCKMODE mode) {
#if PG_VERSION_NUM >= 170000
    return LockHeldByMe(&tag, mode, false);
#else
    return LockHeldByMe(&tag, mode);
#endif
}

/// It lasts until it is freed.
inline WaitEventSet *make_wait_event_set(int events) {
#if PG_VERSION_NUM >= 170000
    return CreateWaitEventSet(nullptr, events);
#else
    return CreateWaitEventSet(TopMemoryContext, events);
#endif
}

/// The value belongs to the caller. False at the end.
inline bool next_sorted(Tuplesortstate *sort, Datum &value) {
    bool is_null;
#if PG_VERSION_NUM >= 160000
    return tuplesort_getdatum(sort, true, true, &value, &is_null, nullptr);
#else
    return tuplesort_getdatum(sort, true, &value, &is_null, nullptr);
#endif
}

inline bool is_virtual([[maybe_unused]] const FormData_pg_attribute &column) {
#if PG_VERSION_NUM >= 180000
    return column.attgenerated == ATTRIBUTE_GENERATED_VIRTUAL;
#else
    return false;
#endif
}

inline void reverse(SortGroupClause *clause) {
    clause->sortop = get_commutator(clause->sortop);
    clause->nulls_first = !clause->nulls_first;
#if PG_VERSION_NUM >= 180000
    clause->reverse_sort = !clause->reverse_sort;
#endif
}

inline bool may_execute(Oid function, Oid role) {
#if PG_VERSION_NUM >= 160000
    return object_aclcheck(ProcedureRelationId, function, role, ACL_EXECUTE) == ACLCHECK_OK;
#else
    return pg_proc_aclcheck(function, role, ACL_EXECUTE) == ACLCHECK_OK;
#endif
}

inline bool may_create_in(Oid schema, Oid role) {
#if PG_VERSION_NUM >= 160000
    return object_aclcheck(NamespaceRelationId, schema, role, ACL_CREATE) == ACLCHECK_OK;
#else
    return pg_namespace_aclcheck(schema, role, ACL_CREATE) == ACLCHECK_OK;
#endif
}

inline bool may_set_role(Oid member, Oid role) {
#if PG_VERSION_NUM >= 160000
    return member_can_set_role(member, role);
#else
    return is_member_of_role(member, role);
#endif
}

inline bool may_use_server(Oid server, Oid role) {
#if PG_VERSION_NUM >= 160000
    return object_aclcheck(ForeignServerRelationId, server, role, ACL_USAGE) == ACLCHECK_OK;
#else
    return pg_foreign_server_aclcheck(server, role, ACL_USAGE) == ACLCHECK_OK;
#endif
}

inline std::span<config_generic *> all_settings() {
#if PG_VERSION_NUM >= 160000
    int count;
    config_generic **settings = get_guc_variables(&count);
    return {settings, static_cast<std::size_t>(count)};
#else
    return {get_guc_variables(), static_cast<std::size_t>(GetNumConfigOptions())};
#endif
}

/// Creates and acquires a logical slot that goes again unless it is made persistent.
/// From 17 on it is a failover slot.
inline void create_ephemeral_slot(const char *name) {
#if PG_VERSION_NUM >= 170000
    ReplicationSlotCreate(name, true, RS_EPHEMERAL, false, true, false);
#else
    ReplicationSlotCreate(name, true, RS_EPHEMERAL, false);
#endif
}

inline void acquire_slot(const char *name) {
#if PG_VERSION_NUM >= 180000
    ReplicationSlotAcquire(name, true, true);
#else
    ReplicationSlotAcquire(name, true);
#endif
}

inline bool is_invalidated(const ReplicationSlotPersistentData &slot) {
#if PG_VERSION_NUM >= 160000
    return slot.invalidated != RS_INVAL_NONE;
#else
    return slot.invalidated_at != InvalidXLogRecPtr;
#endif
}

/// The old or new row of a decoded change, which is wrapped before 17.
template <class Decoded>
HeapTuple decoded_tuple(Decoded *row) {
#if PG_VERSION_NUM >= 170000
    return row;
#else
    return row ? &row->tuple : nullptr;
#endif
}

/// Whether the node is part of SQL/JSON syntax, which names no function.
inline bool is_json_syntax([[maybe_unused]] const Node *node) {
#if PG_VERSION_NUM >= 170000
    return IsA(node, JsonConstructorExpr) || IsA(node, JsonExpr);
#elif PG_VERSION_NUM >= 160000
    return IsA(node, JsonConstructorExpr);
#else
    return false;
#endif
}

/// Whether the operator is <, <=, =, <>, >= or > of some ordering, and so is null only if an operand is.
inline bool is_comparison(Oid operation) {
#if PG_VERSION_NUM >= 180000
    return get_op_index_interpretation(operation) != NIL;
#else
    return get_op_btree_interpretation(operation) != NIL;
#endif
}

/// Since 18 a NOT NULL constraint can be NOT VALID.
inline bool is_proven_not_null(Relation relation, AttrNumber column) {
#if PG_VERSION_NUM >= 180000
    return TupleDescCompactAttr(RelationGetDescr(relation), column - 1)->attnullability == ATTNULLABLE_VALID;
#else
    return TupleDescAttr(RelationGetDescr(relation), column - 1)->attnotnull;
#endif
}

/// Since 17 an interval can be infinite.
inline bool is_infinite([[maybe_unused]] const Interval *interval) {
#if PG_VERSION_NUM >= 170000
    return INTERVAL_NOT_FINITE(interval);
#else
    return false;
#endif
}

inline void init_range_table(EState *estate, Query *query) {
#if PG_VERSION_NUM >= 180000
    ExecInitRangeTable(estate, query->rtable, query->rteperminfos, bms_make_singleton(1));
#elif PG_VERSION_NUM >= 160000
    ExecInitRangeTable(estate, query->rtable, query->rteperminfos);
#else
    ExecInitRangeTable(estate, query->rtable);
#endif
}

/// A STABLE function in SQL, owned by the current role, that RETURNS TABLE. The three arrays cover all its parameters.
inline Oid create_sql_function(const char *name, Oid schema, Oid result_type, oidvector *inputs, Datum types,
                               Datum modes, Datum names, List *statements, bool replaces) {
    return ProcedureCreate(name, schema, replaces, true, result_type, GetUserId(), SQLlanguageId, F_FMGR_SQL_VALIDATOR,
                           "", nullptr, reinterpret_cast<Node *>(list_make1(statements)), PROKIND_FUNCTION, false,
                           false, false, PROVOLATILE_STABLE, PROPARALLEL_UNSAFE, inputs, types, modes, names, NIL, 0,
#if PG_VERSION_NUM >= 180000
                           NIL,
#endif
                           0, InvalidOid, 100, 100)
        .objectId;
}

/// False if a trigger skips the row.
inline bool fire_before_update(EState *estate, EPQState *recheck, ResultRelInfo *target, ItemPointer old_row,
                               TupleTableSlot *row) {
#if PG_VERSION_NUM >= 180000
    return ExecBRUpdateTriggers(estate, recheck, target, old_row, nullptr, row, nullptr, nullptr, false);
#elif PG_VERSION_NUM >= 160000
    return ExecBRUpdateTriggers(estate, recheck, target, old_row, nullptr, row, nullptr, nullptr);
#else
    return ExecBRUpdateTriggers(estate, recheck, target, old_row, nullptr, row, nullptr);
#endif
}

inline bool fire_before_delete(EState *estate, EPQState *recheck, ResultRelInfo *target, ItemPointer row) {
#if PG_VERSION_NUM >= 180000
    return ExecBRDeleteTriggers(estate, recheck, target, row, nullptr, nullptr, nullptr, nullptr, false);
#elif PG_VERSION_NUM >= 160000
    return ExecBRDeleteTriggers(estate, recheck, target, row, nullptr, nullptr, nullptr, nullptr);
#else
    return ExecBRDeleteTriggers(estate, recheck, target, row, nullptr, nullptr);
#endif
}

#if PG_VERSION_NUM >= 180000

inline IndexScanDesc begin_index_scan(Relation table, Relation index, Snapshot snapshot, int keys, int distances = 0) {
    return index_beginscan(table, index, snapshot, nullptr, keys, distances);
}
inline void run_to_end(QueryDesc *query) {
    ExecutorRun(query, ForwardScanDirection, 0);
}
inline MinimalTuple form_minimal_tuple(TupleDesc columns, Datum *values, bool *nulls) {
    return heap_form_minimal_tuple(columns, values, nulls, 0);
}
inline void expand_entry(RangeTblEntry *entry, int index, int levels_up, List **names, List **vars) {
    expandRTE(entry, index, levels_up, VAR_RETURNING_DEFAULT, -1, true, names, vars);
}
inline int16 strategy_of(const PathKey *key) {
    return key->pk_cmptype == COMPARE_GT ? BTGreaterStrategyNumber : BTLessStrategyNumber;
}
/// Replaces references to grouping expressions by the expressions.
inline Node *expand_group_references(Query *query, Node *expression) {
    return query->hasGroupRTE ? flatten_group_exprs(nullptr, query, expression) : expression;
}
/// The expression of a column that is computed when read, else null.
inline Node *virtual_column_expression(Relation relation, AttrNumber column) {
    return is_virtual(*TupleDescAttr(RelationGetDescr(relation), column - 1))
               ? build_generation_expression(relation, column)
               : nullptr;
}

#else

inline int16 strategy_of(const PathKey *key) {
    return static_cast<int16>(key->pk_strategy);
}
inline IndexScanDesc begin_index_scan(Relation table, Relation index, Snapshot snapshot, int keys, int distances = 0) {
    return index_beginscan(table, index, snapshot, keys, distances);
}
inline void run_to_end(QueryDesc *query) {
    ExecutorRun(query, ForwardScanDirection, 0, true);
}
inline MinimalTuple form_minimal_tuple(TupleDesc columns, Datum *values, bool *nulls) {
    return heap_form_minimal_tuple(columns, values, nulls);
}
inline void expand_entry(RangeTblEntry *entry, int index, int levels_up, List **names, List **vars) {
    expandRTE(entry, index, levels_up, -1, true, names, vars);
}
inline Node *expand_group_references(Query *, Node *expression) {
    return expression;
}
inline Node *virtual_column_expression(Relation, AttrNumber) {
    return nullptr;
}

#endif

} // namespace trickle::pg
