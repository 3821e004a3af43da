// WITH, and WITH RECURSIVE.
#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/clauses/correlation.hpp"
#include "plan/stages/types.hpp"

extern "C" {
#include "parser/parse_coerce.h"
}

namespace trickle::plan {

namespace {

/// Past this, a CTE that is read twice is stored, or a chain of them would double at each link.
constexpr int max_shared_blocks = 16;

struct Declaration {
    const Frame *frame;
    const CommonTableExpr *cte;
};

Declaration find_declaration(const Frame &from, const RangeTblEntry *reference) {
    const Frame *frame = &from;
    for (Index level = 0; frame->is_side || level < reference->ctelevelsup; frame = frame->parent)
        level += !frame->is_side;
    for (const CommonTableExpr *cte : pg::each<CommonTableExpr>(frame->query->cteList))
        if (strcmp(cte->ctename, reference->ctename) == 0)
            return {frame, cte};
    elog(ERROR, "could not find CTE \"%s\"", reference->ctename);
    pg_unreachable();
}

/// No table can hold the anonymous rows that SEARCH and CYCLE add, so they are stored as text.
struct Path {
    int column;
    Oid type;
    /// What this backend calls the rows' type.
    int32 typmod;

    Node *stored(Node *value) const {
        return pg::with_collation(
            coerce_to_target_type(nullptr, value, type, TEXTOID, -1, COERCION_EXPLICIT, COERCE_EXPLICIT_CAST, -1),
            C_COLLATION_OID);
    }
    Node *restored(Node *string) const {
        auto number = [](Oid of, Datum value) {
            return makeConst(of, -1, InvalidOid, sizeof(int32), value, false, true);
        };
        return pg::call(type == RECORDOID ? F_RECORD_IN : F_ARRAY_IN, type,
                        list_make3(pg::call(F_TEXTOUT, CSTRINGOID, list_make1(string)), number(OIDOID, RECORDOID),
                                   number(INT4OID, Int32GetDatum(typmod))));
    }
};

/// Leaves out one whose text would not say all, or would tell equal rows apart.
pg::Vector<Path> paths_of(const CommonTableExpr *cte, const pg::Vector<pg::ColumnType> &columns, bool is_distinct) {
    pg::Vector<Path> paths;
    auto find = [&](const char *name) {
        auto names = pg::each<Node>(cte->ctecolnames);
        return static_cast<int>(
            std::ranges::find_if(names, [&](Node *other) { return strcmp(strVal(other), name) == 0; }) - names.begin());
    };
    auto add = [&](const char *name, List *fields, bool has_depth) {
        TupleDesc row = CreateTemplateTupleDesc(list_length(fields) + has_depth);
        for (AttrNumber number = 1; number <= row->natts; number++) {
            const char *field = number > has_depth ? strVal(list_nth(fields, number - 1 - has_depth)) : "*DEPTH*";
            pg::ColumnType type = number > has_depth ? columns[find(field)] : pg::ColumnType{INT8OID};
            if (!reads_back_the_same(type.type) || (is_distinct && !pg::equal_means_identical(type)))
                return;
            TupleDescInitEntry(row, number, field, type.type, type.typmod, 0);
            TupleDescInitEntryCollation(row, number, type.collation);
        }
        paths.push_back({find(name), columns[find(name)].type, BlessTupleDesc(row)->tdtypmod});
    };
    if (const CTESearchClause *search = cte->search_clause)
        add(search->search_seq_column, search->search_col_list, search->search_breadth_first);
    if (const CTECycleClause *cycle = cte->cycle_clause)
        add(cycle->cycle_path_column, cycle->cycle_col_list, false);
    return paths;
}

Linear rows_of(const Stage *stage, const Correlation &correlation, const pg::Vector<Path> &paths, bool with_copies) {
    Block block = correlation.scan(stage);
    auto *count = static_cast<Node *>(llast(block.outputs));
    block.outputs = list_copy_head(block.outputs, list_length(block.outputs) - 2);
    for (const Path &path : paths)
        pg::each<Node>(block.outputs)[path.column] = path.restored(pg::nth(block.outputs, path.column));
    // Under UNION, a row is stored with a count of zero while an equal one stands in for it.
    block.conditions = lappend(block.conditions, pg::call(F_INT8GT, BOOLOID, list_make2(count, pg::int8_const(0))));
    if (with_copies)
        repeat_rows(block, count);
    return {block};
}

/// Adds the parent row's round and count to a block of the recursive term. False unless it reads that row once,
/// directly.
bool add_parent(Block &block, const Stage *stage) {
    int reads = 0, parent = 0;
    for (int i = 0; i < block.inputs.size(); i++) {
        const Input &input = block.inputs[i];
        if (input.stage == stage && !input.is_lookup) {
            reads++;
            parent = i + 1;
        } else if (input.stage && stages_behind({scan_of(input.stage)}).contains(stage)) {
            return false;
        }
    }
    List *columns = vars_for(stage->columns.span(), parent);
    block.outputs = list_concat(block.outputs, list_copy_tail(columns, stage->columns.size() - 2));
    return reads == 1;
}

/// Runs one recursion for each value of a domain: its keys become the first columns, which each step hands on.
Correlation decorrelate_recursion(const Frame &frame, Stage *stage, Linear &first, Linear &step) {
    Linear both = first.copy();
    both.append(step);
    Correlation correlation = by_domain(frame, both);
    pg::Vector<pg::ColumnType> types = types_of(both);
    for (int key = 0; key < correlation.keys.size(); key++) {
        stage->columns.insert(key, types[key]);
        stage->names.insert(key, psprintf("key%d", key + 1));
    }

    std::copy_n(both.begin(), first.size(), first.begin());
    for (int i = 0; i < step.size(); i++) {
        const Block &joined = both[first.size() + i];
        Block &block = step[i] = replace_vars(joined, [&](const Var *var) -> Node * {
            pg::ColumnType type{var->vartype, var->vartypmod, var->varcollid};
            return joined.input_of(var).stage == stage ? type.var(var->varno, var->varattno + correlation.keys.size())
                                                       : nullptr;
        });
        for (int input = 0; input < block.inputs.size(); input++)
            for (int key = 0; block.inputs[input].stage == stage && key < correlation.keys.size(); key++)
                block.conditions = lappend(block.conditions, pg::equal_or_both_null(correlation.keys[key],
                                                                                    types[key].var(input + 1, key + 1),
                                                                                    pg::nth(block.outputs, key)));
    }
    return correlation;
}

Linear plan_recursive(const Frame &parent, const CommonTableExpr *cte, Query *query) {
    Frame frame{parent.planner, &parent, query};
    pg::Vector<pg::ColumnType> columns;
    for (int i = 0; i < list_length(cte->ctecoltypes); i++)
        columns.push_back({list_nth_oid(cte->ctecoltypes, i), list_nth_int(cte->ctecoltypmods, i),
                           list_nth_oid(cte->ctecolcollations, i)});
    const auto *operation = castNode(SetOperationStmt, frame.query->setOperations);
    pg::Vector<Path> paths = paths_of(cte, columns, !operation->all);
    List *distinct = list_copy(operation->groupClauses);
    for (const Path &path : paths) {
        columns[path.column] = {TEXTOID, -1, C_COLLATION_OID};
        if (distinct)
            pg::each<SortGroupClause>(distinct)[path.column] = pg::default_clause(TEXTOID);
    }
    columns.append(std::array<pg::ColumnType, 2>{{{INT8OID}, {INT8OID}}});
    Stage *stage = frame.add_stage(Stage::Kind::Fixpoint, {}, columns);

    // What is planned within the recursive term refers to this stage, and is of no use after it.
    pg::Vector<Planner::Planned> &planned = frame.planner.planned;
    int planned_before = planned.size();
    planned.push_back({cte, rows_of(stage, {}, paths, false)});
    Linear first = plan_arm(frame, operation, operation->larg), step = plan_arm(frame, operation, operation->rarg);
    planned.truncate(planned_before);
    for (Linear *arm : {&first, &step})
        for (const Path &path : paths) {
            List *outputs = vars_for(types_of(*arm).span());
            pg::each<Node>(outputs)[path.column] = path.stored(pg::nth(outputs, path.column));
            *arm = project(*arm, outputs);
        }

    Correlation correlation =
        is_correlated(first) || is_correlated(step) ? decorrelate_recursion(frame, stage, first, step) : Correlation();
    for (Block &block : step)
        if (!add_parent(block, stage))
            frame.give_up("a recursive term that groups or ranks its rows, or correlates a subquery with them");
    if (frame.planner.obstacle == nullptr) {
        stage->input = first;
        stage->fixpoint.step = step;
        stage->fixpoint.is_correlated = correlation.is_needed();
        Oid hops = GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum("hops"),
                                   get_namespace_oid("trickle", false));
        for (int column = 0; !operation->all && column < stage->columns.size(); column++)
            if (stage->columns[column].type == hops)
                stage->fixpoint.hops = column;
        if (!operation->all)
            stage->fixpoint.distinct = correlation.keys.copy();
        stage->fixpoint.distinct.append(pg::each<SortGroupClause>(distinct));
    }
    return rows_of(stage, correlation, paths, operation->all);
}

} // namespace

Query *inlined_cte(const Frame &frame, const RangeTblEntry *reference) {
    const CommonTableExpr *cte = find_declaration(frame, reference).cte;
    Node *query = pg::copy(cte->ctequery);
    IncrementVarSublevelsUp(query, static_cast<int>(reference->ctelevelsup), 1);
    return castNode(Query, query);
}

Linear plan_cte(const Frame &frame, const RangeTblEntry *reference) {
    auto [declaring, cte] = find_declaration(frame, reference);
    if (const Planner::Planned *known = frame.planner.find(cte))
        return known->rows;

    // It sits directly below the level that declares it, and sees none of that level's rows.
    Frame level{frame.planner, declaring->parent, declaring->query};
    auto plan_below = [cte = cte](const Frame &parent, Query *query) {
        return cte->cterecursive ? plan_recursive(parent, cte, query) : plan_subquery(parent, query);
    };
    bool is_inlined = frame.planner.correlated.contains(cte);
    Linear rows = is_inlined ? Linear() : plan_below(level, castNode(Query, cte->ctequery));
    if (is_inlined || is_correlated(rows)) {
        frame.planner.correlated.intern(cte);
        return plan_below(frame, inlined_cte(frame, reference));
    }
    if (cte->cterefcount > 1 &&
        (rows.size() > max_shared_blocks ||
         (is_too_wide_to_repeat(rows) && can_be_stored(rows) && can_store(types_of(rows).span()))))
        rows = store(level, rows);
    // An obstacle reaches the level that declares it, so a stand-in does for all its other uses too.
    frame.planner.planned.push_back({cte, rows});
    return rows;
}

} // namespace trickle::plan
