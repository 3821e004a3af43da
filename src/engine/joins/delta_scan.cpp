// A delta appears in a query as a named tuplestore, whose paths a hook replaces by a custom scan.
//
// A table's state before its changes is `table UNION ALL negated delta`. The planner can look rows up in such
// a union only if both arms can be looked up, so the delta's arm offers a hashed path for each way in which
// the table's arm can use an index.
#include "engine/joins/delta_scan.hpp"

#include "engine/joins/join_order.hpp"
#include "pg/trees/queries.hpp"

extern "C" {
#include "optimizer/clauses.h"
#include "access/parallel.h"
#include "nodes/extensible.h"
#include "optimizer/cost.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/restrictinfo.h"
#include "utils/selfuncs.h"
}

namespace trickle::engine {

namespace {

constexpr const char *scan_name = "TrickleDelta";

set_rel_pathlist_hook_type next_pathlist_hook = nullptr;
get_relation_stats_hook_type next_statistics_hook = nullptr;

/// Never called: its address marks a parameter list as ours.
void mark_parameters(ParseState *, void *) {}

int input_index(const RangeTblEntry *entry) {
    return pg_strtoint32(entry->enrname);
}

const DeltaInput &input_at(ParamListInfo parameters, int index) {
    return (*static_cast<const pg::Vector<DeltaInput> *>(parameters->parserSetupArg))[index];
}

/// The delta behind a delta entry or an old state; null for any other entry.
const DeltaInput *input_of(const PlannerInfo *root, const RangeTblEntry *entry) {
    ParamListInfo parameters = root->glob ? root->glob->boundParams : nullptr;
    bool is_ours = entry->enrname && parameters && parameters->parserSetup == mark_parameters;
    return is_ours ? &input_at(parameters, input_index(entry)) : nullptr;
}

// Execution.

struct Scan {
    CustomScanState node;
    /// Both are null if the plan was made for changes that there are not this time.
    const Delta *delta;
    Delta::Cursor *cursor;

    struct Key {
        ExprState *value;
        FmgrInfo hash;
        Oid collation;
    };
    /// Over the delta's rows, and over the outer row. Empty for a plain scan.
    pg::Vector<Key> row_keys, probe_keys;
    /// Chains of row numbers counted from 1, built at the first probe.
    uint32 *buckets, *next_in_bucket;
    uint32 bucket_mask;
    std::optional<uint32> next_match;
    /// In a parallel scan: the first row that no process has taken, and those that this one has yet to return.
    pg_atomic_uint64 *next_free;
    int64 next_taken, end_taken;
};

TupleTableSlot *store_row(Scan *scan) {
    return scan->cursor->tuple().store_in(scan->node.ss.ss_ScanTupleSlot);
}

/// Null if a key is null, which matches nothing.
uint32 *bucket_for(Scan *scan, const pg::Vector<Scan::Key> &keys) {
    ExprContext *context = scan->node.ss.ps.ps_ExprContext;
    return pg::in_context(context->ecxt_per_tuple_memory, [&]() -> uint32 * {
        uint32 hash = 0;
        for (Scan::Key &key : keys) {
            bool is_null;
            Datum value = ExecEvalExpr(key.value, context, &is_null);
            if (is_null)
                return nullptr;
            hash = hash * 31 + DatumGetUInt32(FunctionCall1Coll(&key.hash, key.collation, value));
        }
        return &scan->buckets[hash & scan->bucket_mask];
    });
}

void build_buckets(Scan *scan) {
    auto rows = static_cast<uint32>(scan->delta->size());
    scan->bucket_mask = pg_nextpower2_32(std::max(rows, 8U) * 2) - 1;
    scan->buckets = pg::make_array<uint32>(scan->bucket_mask + 1);
    scan->next_in_bucket = pg::make_array<uint32>(rows + 1);
    ExprContext *context = scan->node.ss.ps.ps_ExprContext;
    for (uint32 row = rows; row > 0; row--) {
        CHECK_FOR_INTERRUPTS();
        scan->cursor->move_to(row - 1);
        context->ecxt_scantuple = store_row(scan);
        if (uint32 *bucket = bucket_for(scan, scan->row_keys))
            scan->next_in_bucket[row] = std::exchange(*bucket, row);
        ResetExprContext(context);
    }
}

TupleTableSlot *next_in_parallel(Scan *scan) {
    constexpr int64 rows_at_once = 1024;
    if (scan->next_taken == scan->end_taken) {
        scan->next_taken = static_cast<int64>(pg_atomic_fetch_add_u64(scan->next_free, rows_at_once));
        scan->end_taken = scan->next_taken + rows_at_once;
    }
    if (scan->next_taken >= scan->delta->size())
        return nullptr;
    scan->cursor->move_to(scan->next_taken++);
    return store_row(scan);
}

TupleTableSlot *next_row(ScanState *state) {
    auto *scan = reinterpret_cast<Scan *>(state);
    if (scan->delta == nullptr)
        return nullptr;
    if (scan->next_free)
        return next_in_parallel(scan);
    if (scan->row_keys.empty())
        return scan->cursor->next() ? store_row(scan) : nullptr;
    if (scan->buckets == nullptr)
        pg::in_context(state->ps.state->es_query_cxt, [&] { build_buckets(scan); });
    if (!scan->next_match) {
        const uint32 *bucket = bucket_for(scan, scan->probe_keys);
        scan->next_match = bucket ? *bucket : 0;
    }
    // The node's conditions reject the rows that only share a bucket.
    uint32 row = *scan->next_match;
    if (row == 0)
        return nullptr;
    scan->next_match = scan->next_in_bucket[row];
    scan->cursor->move_to(row - 1);
    return store_row(scan);
}

/// A worker gets each delta's segment as the value of a parameter.
const Delta *delta_for(const CustomScan *plan, ParamListInfo parameters) {
    int index = intVal(linitial(plan->custom_private));
    if (!IsParallelWorker())
        return input_at(parameters, index).delta;
    pg::Vector<pg::ColumnType> types;
    for (TargetEntry *column : pg::each<TargetEntry>(plan->custom_scan_tlist).subspan(1))
        types.push_back(pg::ColumnType::of(pg::node(column->expr)));
    dsm_handle handle = DatumGetUInt32(parameters->params[index].value);
    return handle == DSM_HANDLE_INVALID ? nullptr : Delta::attach(RowShape(types.span()), handle);
}

void begin_scan(CustomScanState *state, EState *estate, int) {
    auto *scan = reinterpret_cast<Scan *>(state);
    const auto *plan = castNode(CustomScan, state->ss.ps.plan);
    scan->delta = delta_for(plan, estate->es_param_list_info);
    if (scan->delta == nullptr)
        return;
    scan->cursor = pg::make<Delta::Cursor>(*scan->delta);
    if (!scan->delta->is_in_memory())
        return;
    for (int i = 0; OpExpr * match : pg::each<OpExpr>(plan->custom_exprs)) {
        Oid hash_functions[2];
        get_op_hash_functions(match->opno, &hash_functions[0], &hash_functions[1]);
        int row_side = intVal(list_nth(plan->custom_private, ++i));
        for (int side : {0, 1}) {
            ExprState *value = ExecInitExpr(static_cast<Expr *>(list_nth(match->args, side)), &state->ss.ps);
            Scan::Key &key =
                (side == row_side ? scan->row_keys : scan->probe_keys).push_back({value, {}, match->inputcollid});
            fmgr_info(hash_functions[side], &key.hash);
        }
    }
}

const CustomExecMethods exec_methods = {
    .CustomName = scan_name,
    .BeginCustomScan = begin_scan,
    .ExecCustomScan =
        [](CustomScanState *state) {
            return ExecScan(&state->ss, next_row, [](ScanState *, TupleTableSlot *) { return true; });
        },
    .EndCustomScan = [](CustomScanState *) {},
    .ReScanCustomScan =
        [](CustomScanState *state) {
            auto *scan = reinterpret_cast<Scan *>(state);
            if (scan->cursor)
                scan->cursor->rewind();
            scan->next_match.reset();
            scan->next_taken = scan->end_taken;
        },
    .EstimateDSMCustomScan = [](CustomScanState *, ParallelContext *) { return sizeof(pg_atomic_uint64); },
    .InitializeDSMCustomScan =
        [](CustomScanState *state, ParallelContext *, void *shared) {
            pg_atomic_init_u64(reinterpret_cast<Scan *>(state)->next_free = static_cast<pg_atomic_uint64 *>(shared), 0);
        },
    .ReInitializeDSMCustomScan = [](CustomScanState *, ParallelContext *,
                                    void *shared) { pg_atomic_write_u64(static_cast<pg_atomic_uint64 *>(shared), 0); },
    .InitializeWorkerCustomScan =
        [](CustomScanState *state, shm_toc *, void *shared) {
            reinterpret_cast<Scan *>(state)->next_free = static_cast<pg_atomic_uint64 *>(shared);
        },
};

const CustomScanMethods scan_methods = {
    .CustomName = scan_name,
    .CreateCustomScanState =
        [](CustomScan *) {
            auto *scan = pg::make<Scan>();
            NodeSetTag(scan, T_CustomScanState);
            scan->node.methods = &exec_methods;
            return pg::node(scan);
        },
};

// Planning.

/// Which side of a join condition is over the delta's rows, if the condition can be hashed.
std::optional<int> hashed_side(const RelOptInfo *relation, const RestrictInfo *condition) {
    if (!OidIsValid(condition->hashjoinoperator) || !op_strict(condition->hashjoinoperator))
        return std::nullopt;
    if (bms_equal(condition->left_relids, relation->relids) && !bms_overlap(condition->right_relids, relation->relids))
        return 0;
    if (bms_equal(condition->right_relids, relation->relids) && !bms_overlap(condition->left_relids, relation->relids))
        return 1;
    return std::nullopt;
}

std::span<RestrictInfo *> join_conditions(const Path &path) {
    return pg::each<RestrictInfo>(path.param_info ? path.param_info->ppi_clauses : NIL);
}

Plan *plan_path(PlannerInfo *root, RelOptInfo *relation, CustomPath *path, List *outputs, List *conditions, List *) {
    RangeTblEntry *entry = planner_rt_fetch(relation->relid, root);
    CustomScan *plan = makeNode(CustomScan);
    plan->scan.plan.targetlist = outputs;
    plan->scan.plan.qual = extract_actual_clauses(conditions, false);
    plan->flags = path->flags;
    plan->methods = &scan_methods;
    List *columns = NIL;
    pg::expand_entry(entry, static_cast<int>(relation->relid), 0, nullptr, &columns);
    for (Var *column : pg::each<Var>(columns))
        plan->custom_scan_tlist =
            lappend(plan->custom_scan_tlist, makeTargetEntry(&column->xpr, column->varattno, nullptr, false));

    plan->custom_private = list_make1(makeInteger(input_index(entry)));
    for (const RestrictInfo *condition : join_conditions(path->path))
        if (std::optional<int> side = hashed_side(relation, condition)) {
            plan->custom_exprs = lappend(plan->custom_exprs, pg::copy(condition->clause));
            plan->custom_private = lappend(plan->custom_private, makeInteger(*side));
        }
    return &plan->scan.plan;
}

const CustomPathMethods path_methods = {.CustomName = scan_name, .PlanCustomPath = plan_path};

void add_scan_path(PlannerInfo *root, RelOptInfo *relation, const Delta &delta, Relids outer) {
    CustomPath *custom = makeNode(CustomPath);
    custom->flags = CUSTOMPATH_SUPPORT_PROJECTION;
    custom->methods = &path_methods;
    Path &path = custom->path;
    path.pathtype = T_CustomScan;
    path.parent = relation;
    path.pathtarget = relation->reltarget;
    path.param_info = get_baserel_parampathinfo(root, relation, outer);
    path.parallel_safe = relation->consider_parallel;
    path.rows = path.param_info ? path.param_info->ppi_rows : relation->rows;

    std::span<RestrictInfo *> conditions = join_conditions(path);
    bool is_hashed = delta.is_in_memory() &&
                     std::any_of(conditions.begin(), conditions.end(),
                                 [&](const RestrictInfo *c) { return hashed_side(relation, c).has_value(); });
    double rows_read = is_hashed ? path.rows : relation->tuples;
    path.total_cost = rows_read * (cpu_tuple_cost + relation->baserestrictcost.per_tuple +
                                   cpu_operator_cost * static_cast<double>(conditions.size()));
    // add_path() would drop a path that looks no better than another, though the union needs its very parameters.
    relation->pathlist = lappend(relation->pathlist, custom);
    if (!path.parallel_safe || path.param_info || delta.size() < min_parallel_rows)
        return;
    Path &partial = pg::make<CustomPath>(*custom)->path;
    partial.parallel_aware = true;
    partial.parallel_workers = max_parallel_workers_per_gather;
    partial.rows /= partial.parallel_workers + 1;
    partial.total_cost /= partial.parallel_workers + 1;
    add_partial_path(relation, &partial);
}

pg::Vector<RelOptInfo *> arms_of(const PlannerInfo *root, Index parent) {
    pg::Vector<RelOptInfo *> arms;
    for (const AppendRelInfo *arm : pg::each<AppendRelInfo>(root->append_rel_list))
        if (arm->parent_relid == parent)
            arms.push_back(root->simple_rel_array[arm->child_relid]);
    return arms;
}

/// The server takes a named tuplestore for one that workers cannot read, and so too any union that it is in.
void allow_workers(PlannerInfo *root, RelOptInfo *relation) {
    relation->consider_parallel = root->glob->parallelModeOK &&
                                  is_parallel_safe(root, pg::node(relation->baserestrictinfo)) &&
                                  is_parallel_safe(root, pg::node(relation->reltarget->exprs));
    if (relation->reloptkind != RELOPT_OTHER_MEMBER_REL)
        return;
    Index parent = root->append_rel_array[relation->relid]->parent_relid;
    root->simple_rel_array[parent]->consider_parallel =
        std::ranges::all_of(arms_of(root, parent), &RelOptInfo::consider_parallel);
}

void replace_paths(PlannerInfo *root, RelOptInfo *relation, Index index, RangeTblEntry *entry) {
    if (next_pathlist_hook)
        next_pathlist_hook(root, relation, index, entry);
    const DeltaInput *input = input_of(root, entry);
    if (input == nullptr || IS_DUMMY_REL(relation))
        return;
    if (entry->rtekind == RTE_SUBQUERY) {
        // Before 18 a union counts only the rows that pass its filters, which distorts the estimates for joins.
        relation->tuples = 0;
        for (const RelOptInfo *arm : arms_of(root, index))
            relation->tuples += arm->tuples;
        return;
    }

    relation->pathlist = NIL;
    allow_workers(root, relation);
    if (input->is_prefiltered)
        relation->rows = relation->tuples;
    add_scan_path(root, relation, *input->delta, relation->lateral_relids);
    if (relation->reloptkind != RELOPT_OTHER_MEMBER_REL)
        return;
    Index parent = root->append_rel_array[index]->parent_relid;
    if (input_of(root, planner_rt_fetch(parent, root)))
        for (const Path *table_path : pg::each<Path>(arms_of(root, parent)[0]->pathlist))
            if (table_path->param_info)
                add_scan_path(root, relation, *input->delta, PATH_REQ_OUTER(table_path));
}

bool borrow_statistics(PlannerInfo *root, RangeTblEntry *entry, AttrNumber number, VariableStatData *statistics) {
    const DeltaInput *input = input_of(root, entry);
    if (input == nullptr || !OidIsValid(input->table) || number < 2)
        return next_statistics_hook && next_statistics_hook(root, entry, number, statistics);
    auto column = static_cast<AttrNumber>(input->columns[number - 2]);
    statistics->statsTuple = SearchSysCache3(STATRELATTINH, ObjectIdGetDatum(input->table), Int16GetDatum(column),
                                             BoolGetDatum(input->with_children));
    statistics->freefunc = ReleaseSysCache;
    statistics->acl_ok = pg_class_aclcheck(input->table, GetUserId(), ACL_SELECT) == ACLCHECK_OK;
    return true;
}

} // namespace

void install_delta_scans() {
    RegisterCustomScanMethods(&scan_methods);
    next_pathlist_hook = std::exchange(set_rel_pathlist_hook, replace_paths);
    next_statistics_hook = std::exchange(get_relation_stats_hook, borrow_statistics);
    install_join_search();
}

ParamListInfo delta_parameters(const pg::Vector<DeltaInput> *inputs) {
    ParamListInfo parameters = makeParamList(inputs->size());
    // They are not marked as constant, so the planner only estimates by them.
    for (int i = 0; const DeltaInput &input : *inputs) {
        const Const *value = input.parameter;
        parameters->params[i++] =
            value ? ParamExternData{value->constvalue, value->constisnull, 0, value->consttype} : ParamExternData{};
    }
    parameters->parserSetup = mark_parameters;
    parameters->parserSetupArg = const_cast<pg::Vector<DeltaInput> *>(inputs);
    return parameters;
}

pg::Vector<dsm_segment *> share_deltas(const pg::Vector<DeltaInput> &inputs, ParamListInfo parameters) {
    pg::Vector<dsm_segment *> segments;
    for (int i = 0; i < inputs.size(); i++) {
        int first = static_cast<int>(std::ranges::find(inputs, inputs[i].delta, &DeltaInput::delta) - inputs.begin());
        if (inputs[i].has_changes())
            parameters->params[i] =
                first < i
                    ? parameters->params[first]
                    : ParamExternData{UInt32GetDatum(dsm_segment_handle(segments.push_back(inputs[i].delta->share()))),
                                      false, 0, OIDOID};
    }
    return segments;
}

RangeTblEntry *delta_entry(const pg::Vector<DeltaInput> &inputs, int index) {
    const Delta &delta = *inputs[index].delta;
    RangeTblEntry *entry = makeNode(RangeTblEntry);
    entry->rtekind = RTE_NAMEDTUPLESTORE;
    entry->enrname = psprintf("%d", index);
    entry->enrtuples = static_cast<double>(delta.size());
    entry->eref = makeAlias("delta", NIL);
    for (int column = -1; column < delta.shape().size(); column++) {
        pg::ColumnType type = column < 0 ? pg::ColumnType{INT8OID} : delta.shape().type(column);
        entry->eref->colnames = lappend(entry->eref->colnames, makeString(psprintf("c%d", column + 2)));
        entry->coltypes = lappend_oid(entry->coltypes, type.type);
        entry->coltypmods = lappend_int(entry->coltypmods, type.typmod);
        entry->colcollations = lappend_oid(entry->colcollations, type.collation);
    }
    return entry;
}

Query *rows_in(const pg::Vector<DeltaInput> &inputs, int index) {
    Query *query = pg::make_select();
    pg::add_from(query, delta_entry(inputs, index));
    const RowShape &shape = inputs[index].delta->shape();
    for (int column = 0; column < shape.size(); column++)
        pg::add_output(query, shape.type(column).var(1, column + 2));
    return query;
}

void mark_as_old_state(RangeTblEntry *subquery, int index) {
    subquery->enrname = psprintf("%d", index);
}

} // namespace trickle::engine
