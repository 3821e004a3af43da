// The stream table stays in the query as it is, so the server checks privileges and applies policies as for any table.
#include "engine/joins/execute.hpp"
#include "pg/ddl/ddl.hpp"
#include "table/definition/rule.hpp"
#include "table/fresh/reads.hpp"
#include "table/fresh/scan.hpp"
#include "table/refresh/partitions.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/fresh/locks.hpp"

extern "C" {
#include "optimizer/cost.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/plancat.h"
#include "optimizer/planner.h"
#include "optimizer/prep.h"
#include "optimizer/restrictinfo.h"
#include "parser/parse_oper.h"
}

namespace trickle::table {

namespace {

planner_hook_type next_planner_hook = nullptr;
get_relation_info_hook_type next_relation_hook = nullptr;
set_rel_pathlist_hook_type next_paths_hook = nullptr;

/// The innermost one.
struct Planning {
    int options = 0;
    /// The tables that it reads fresh.
    List *tables = NIL;
    /// Null if the library was loaded in its course.
    MemoryContext context = nullptr;
    pg::Vector<Parent> parents = {};
} planning;

/// ALTER TABLE validates a foreign key by such a query, and the key must hold for the stored rows.
bool validates_foreign_key(std::string_view text) {
    return text.starts_with("SELECT fk.\"") && text.find(" pk ON ( pk.\"") != std::string_view::npos;
}

PlannedStmt *plan_with_options(Query *query, const char *text, int options, ParamListInfo parameters) {
    int own_options = text && validates_foreign_key(text) ? engine::reads_stored_rows : 0;
    Planning outer = std::exchange(planning, {options | own_options, NIL, CurrentMemoryContext});
    int exclusion = constraint_exclusion;
    PlannedStmt *plan = nullptr;
    PG_TRY();
    {
        plan = (next_planner_hook ? next_planner_hook : standard_planner)(query, text, options, parameters);
        lock_sources(plan, planning.tables, planning.parents.span());
    }
    PG_FINALLY();
    {
        planning = outer;
        constraint_exclusion = exclusion;
    }
    PG_END_TRY();
    return plan;
}

/// What the query does that only stored rows allow. Null if nothing.
const char *use_of_stored_rows(PlannerInfo *root, const RelOptInfo *relation, RangeTblEntry *entry) {
    if (const PlanRowMark *mark = get_plan_rowmark(root->rowMarks, relation->relid); mark && mark->strength != LCS_NONE)
        return "lock rows";
    const pg::PermissionInfo *use = pg::permission_info(root->parse, entry);
    for (int column = SelfItemPointerAttributeNumber; use && column > TableOidAttributeNumber; column--)
        if (bms_is_member(column - FirstLowInvalidHeapAttributeNumber, use->selectedCols))
            return "read system columns";
    return nullptr;
}

bool is_read_fresh(PlannerInfo *root, const RelOptInfo *relation, RangeTblEntry *entry) {
    if (entry->rtekind != RTE_RELATION || entry->relid < FirstNormalObjectId || reads_setting == reads_stored ||
        planning.options & engine::reads_stored_rows || entry->tablesample ||
        std::cmp_equal(root->parse->resultRelation, relation->relid))
        return false;
    // A stream table has a rule, which most others can be told by at no cost.
    Relation table = table_open(entry->relid, NoLock);
    bool has_rules = table->rd_rules != nullptr;
    table_close(table, NoLock);
    std::optional<Definition> definition = has_rules && pg::is_usable() ? find_definition(entry->relid) : std::nullopt;
    if (!definition ||
        !(definition->is_fresh || reads_setting == reads_fresh || planning.options & engine::reads_fresh_rows))
        return false;
    const char *use = use_of_stored_rows(root, relation, entry);
    // The server marks a foreign key's check so.
    if (use && !InNoForceRLSOperation() && stored_reads_depth == 0 && !(planning.options & engine::reads_fresh_rows))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot %s of stream table \"%s\", which is read fresh", use, get_rel_name(entry->relid)),
                errdetail("Some of its rows may not be stored yet."),
                errhint("Use its sources instead, or set trickle.reads to stored."));
    return use == nullptr;
}

/// Pending rows can belong to a partition that is not there yet, so the server must not prune. It is told that the
/// table is a plain one, and the scan finds the stored rows by a query of its own.
void hide_partitions(Oid table, RangeTblEntry *entry, RelOptInfo *relation) {
    entry->relkind = RELKIND_RELATION;
    entry->inh = false;
    relation->part_scheme = nullptr;
    relation->nparts = 0;
    relation->indexlist = NIL;
    for (Oid partition : holders_of_rows(table))
        relation->tuples += std::max(1.0F, pg::class_of(partition, nullptr).value_or(FormData_pg_class{}).reltuples);
}

/// Before 18 the planner has by now dropped the columns of a GROUP BY that follow from the primary key.
void restore_grouping([[maybe_unused]] PlannerInfo *root, [[maybe_unused]] const RelOptInfo *relation) {
#if PG_VERSION_NUM < 180000
#if PG_VERSION_NUM < 160000
    List *&grouping = root->parse->groupClause;
#else
    List *&grouping = root->processed_groupClause;
#endif
    if (grouping == NIL || root->parse->groupingSets)
        return;
    for (TargetEntry *output : pg::each<TargetEntry>(root->processed_tlist)) {
        const auto *column = reinterpret_cast<Var *>(output->expr);
        if (output->ressortgroupref == 0 || !IsA(column, Var) || std::cmp_not_equal(column->varno, relation->relid) ||
            get_sortgroupref_clause_noerr(output->ressortgroupref, grouping))
            continue;
        SortGroupClause *clause = makeNode(SortGroupClause);
        clause->tleSortGroupRef = output->ressortgroupref;
        get_sort_group_operators(column->vartype, false, false, false, &clause->sortop, &clause->eqop, nullptr,
                                 &clause->hashable);
        // In place, since the planner already holds the list.
        if (OidIsValid(clause->eqop))
            grouping = lappend(grouping, clause);
    }
#endif
}

void describe_fresh_table(PlannerInfo *root, Oid table, bool has_children, RelOptInfo *relation) {
    if (next_relation_hook)
        next_relation_hook(root, table, has_children, relation);
    RangeTblEntry *entry = planner_rt_fetch(relation->relid, root);
    if (has_children && planning.context)
        pg::in_context(planning.context, [&] { planning.parents.push_back({table, relation->nparts}); });
    if (!is_read_fresh(root, relation, entry))
        return;
    // No constraint has checked the pending rows yet. A deferred key serves for estimates, but not for proofs.
    for (IndexOptInfo *index : pg::each<IndexOptInfo>(relation->indexlist))
        index->immediate = false;
    restore_grouping(root, relation);
#if PG_VERSION_NUM >= 170000
    relation->notnullattnums = nullptr;
#endif
    if (planning.context && (constraint_exclusion == CONSTRAINT_EXCLUSION_ON || IS_OTHER_REL(relation)))
        constraint_exclusion = CONSTRAINT_EXCLUSION_OFF;
    if (has_children && entry->relkind == RELKIND_PARTITIONED_TABLE)
        hide_partitions(table, entry, relation);
}

/// The first of the path's keys that are among the outputs, and those as the plan has them.
std::pair<List *, List *> order_of(const RelOptInfo *relation, const Path *path) {
    List *keys = NIL, *order = NIL;
    for (PathKey *key : pg::each<PathKey>(path->pathkeys)) {
        std::span<Expr *> outputs = pg::each<Expr>(path->pathtarget->exprs);
        const EquivalenceMember *member = nullptr;
        auto found = std::ranges::find_if(outputs, [&](Expr *output) {
            return (member = find_ec_member_matching_expr(key->pk_eclass, output, relation->relids));
        });
        if (found == outputs.end())
            break;
        Oid comparison =
            get_opfamily_member(key->pk_opfamily, member->em_datatype, member->em_datatype, pg::strategy_of(key));
        keys = lappend(keys, key);
        order = lappend(order, list_make4_oid(static_cast<Oid>(found - outputs.begin()), comparison,
                                              key->pk_eclass->ec_collation, key->pk_nulls_first));
    }
    return {keys, order};
}

Plan *plan_fresh_path(PlannerInfo *, RelOptInfo *relation, CustomPath *path, List *outputs, List *conditions,
                      List *children) {
    CustomScan *plan = makeNode(CustomScan);
    plan->scan.plan.targetlist = outputs;
    plan->scan.plan.qual = extract_actual_clauses(conditions, false);
    plan->scan.scanrelid = relation->relid;
    plan->custom_plans = children;
    plan->custom_private = path->custom_private;
    plan->methods = &fresh_scan_methods;
    return &plan->scan.plan;
}

const CustomPathMethods fresh_path_methods = {.CustomName = fresh_scan_name, .PlanCustomPath = plan_fresh_path};

void add_fresh_path(RelOptInfo *relation, Path *stored, bool is_child) {
    CustomPath *custom = makeNode(CustomPath);
    custom->path = *stored;
    NodeSetTag(custom, T_CustomPath);
    custom->path.pathtype = T_CustomScan;
    custom->path.parallel_aware = custom->path.parallel_safe = false;
    custom->path.parallel_workers = 0;
    custom->methods = &fresh_path_methods;
    custom->custom_paths = is_child ? list_make1(stored) : NIL;
    std::tie(custom->path.pathkeys, custom->custom_private) = order_of(relation, stored);
    add_path(relation, &custom->path);
}

void make_paths_fresh(PlannerInfo *root, RelOptInfo *relation, Index index, RangeTblEntry *entry) {
    if (next_paths_hook)
        next_paths_hook(root, relation, index, entry);
    if (entry->relkind != RELKIND_RELATION || IS_DUMMY_REL(relation) || !is_read_fresh(root, relation, entry))
        return;
    if (planning.context)
        pg::in_context(planning.context, [&] { planning.tables = lappend_oid(planning.tables, entry->relid); });
    // A row that a change removes is known by what becomes of it, so that must be the same each time, byte for byte.
    auto makes_array = [](Node *node, int) { return IsA(node, PlaceHolderVar) && type_is_array(exprType(node)); };
    bool has_child =
        get_rel_relkind(entry->relid) == RELKIND_RELATION && !pg::any_node(relation->reltarget->exprs, makes_array) &&
        !contain_volatile_functions(
            pg::node(list_make3(relation->baserestrictinfo, relation->joininfo, relation->reltarget->exprs)));
    if (has_child && relation->reloptkind == RELOPT_BASEREL)
        generate_useful_gather_paths(root, relation, false);
    List *stored =
        has_child ? relation->pathlist : list_make1(create_seqscan_path(root, relation, relation->lateral_relids, 0));
    relation->pathlist = relation->partial_pathlist = NIL;
    for (Path *path : pg::each<Path>(stored))
        add_fresh_path(relation, path, has_child);
}

} // namespace

void install_fresh_paths() {
    RegisterCustomScanMethods(&fresh_scan_methods);
    next_planner_hook = std::exchange(planner_hook, plan_with_options);
    next_relation_hook = std::exchange(get_relation_info_hook, describe_fresh_table);
    next_paths_hook = std::exchange(set_rel_pathlist_hook, make_paths_fresh);
}

} // namespace trickle::table
