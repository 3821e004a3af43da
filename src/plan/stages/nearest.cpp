#include "plan/stages/nearest.hpp"

#include "plan/clauses/correlation.hpp"
#include "plan/rewrites/ranges.hpp"
#include "plan/stages/calls.hpp"
#include "plan/stages/block.hpp"

extern "C" {
#include "parser/parse_coerce.h"
}

namespace trickle::plan {

namespace {

/// A block's conditions, by what they read.
struct Ties {
    /// The block with only those that read no outer Var.
    Block inner;
    pg::Vector<Tie> equalities, others;

    /// Empty if it is tied to the outer row in any other way.
    static std::optional<Ties> of(const Block &block) {
        Ties ties = {{block.inputs}};
        for (Node *condition : pg::each<Node>(block.conditions))
            if (!has_outer_var(condition))
                ties.inner.conditions = lappend(ties.inner.conditions, condition);
            else if (std::optional<Tie> tie = Tie::of(condition))
                (tie->strategy() == BTEqualStrategyNumber ? ties.equalities : ties.others).push_back(*tie);
            else if (has_own_var(condition))
                return std::nullopt;
        return has_outer_var(ties.inner.expressions()) ? std::nullopt : std::optional(ties);
    }
};

bool is_descending(const SortGroupClause *clause, Node *value) {
    return clause->sortop == lookup_type_cache(exprType(value), TYPECACHE_GT_OPR)->gt_opr;
}

bool is_ascending(const SortGroupClause *clause, Node *value) {
    return clause->sortop == lookup_type_cache(exprType(value), TYPECACHE_LT_OPR)->lt_opr;
}

/// The tie from which the rows are taken. Others may only end them, as a tolerance does.
std::optional<Tie> starting_tie(const Ties &ties, Node *sorted, const SortGroupClause *clause) {
    std::optional<Tie> start;
    for (const Tie &tie : ties.others) {
        if (tie.strategy() == 0 || !equal(pg::strip_relabels(tie.inner), pg::strip_relabels(sorted)) ||
            tie.collation != exprCollation(sorted))
            return std::nullopt;
        if (tie.strategy() < BTEqualStrategyNumber ? is_descending(clause, sorted) : is_ascending(clause, sorted))
            if (std::exchange(start, tie))
                return std::nullopt;
    }
    return start;
}

/// With both sides of one type.
Tie aligned(Tie tie) {
    Oid left, right;
    op_input_types(tie.comparison, &left, &right);
    Oid type = left != right                                  ? INT8OID
               : IsPolymorphicType(left) || left == RECORDOID ? getBaseType(exprType(tie.inner))
                                                              : left;
    for (Node **side : {&tie.inner, &tie.outer})
        *side = pg::with_collation(coerce_to_common_type(nullptr, *side, type, "comparison"), tie.collation);
    return tie;
}

/// If the rows are sorted by their distance from an outer value that an index can be searched by: the two.
std::optional<Tie> distance_tie(const Ties &ties, Node *sorted, const SortGroupClause *clause) {
    std::optional<Tie> tie = ties.others.empty() && exprType(sorted) == FLOAT8OID ? Tie::of(sorted) : std::nullopt;
    Oid mirrored = tie ? get_commutator(tie->comparison) : InvalidOid;
    return OidIsValid(mirrored) && is_ascending(clause, sorted) && !clause->nulls_first &&
                   OidIsValid(get_op_opfamily_sortfamily(mirrored, gist_family(exprType(tie->outer))))
               ? tie
               : std::nullopt;
}

class NearestBuilder {
  public:
    NearestBuilder(const Frame &frame, const Block &rows, List *order) : frame_(frame), rows_(rows), order_(order) {}

    Block build(int64 count, int64 offset);

  private:
    /// Adds an output to the rows, and returns its number among them.
    int carry(Node *value) { return pg::intern(rows_.outputs, value); }
    void prepare_search();
    void add_search(Stage &stage, const pg::Vector<int> &columns);
    Block beaten_answers(Stage &stage, const pg::Vector<int> &columns) const;

    const Frame &frame_;
    Block rows_;
    List *order_;
    std::optional<Ties> ties_;
    /// The outputs that hold outer values by which the answers are searched, and the one that bounds an answer.
    pg::Vector<int> searched_;
    int bound_ = -1;
    Nearest nearest_ = {};
};

void NearestBuilder::prepare_search() {
    if (order_ == NIL)
        return;
    const auto *clause = linitial_node(SortGroupClause, order_);
    Node *sorted = pg::nth(rows_.outputs, bound_ = column_of(clause));
    ties_ = Ties::of(rows_);
    if (!ties_)
        return;
    Block &inner = ties_->inner;
    if (std::optional<Tie> start = starting_tie(*ties_, sorted, clause)) {
        pg::Vector<Tie> all = ties_->equalities.copy();
        all.push_back(*start);
        for (const Tie &given : all) {
            Tie tie = aligned(given);
            if (searched_.contains(carry(tie.outer)) || all.size() > INDEX_MAX_KEYS)
                return;
            searched_.push_back(carry(tie.outer));
            inner.outputs = lappend(inner.outputs, tie.inner);
            inner.conditions = lappend(inner.conditions, pg::null_test(tie.inner, IS_NOT_NULL));
        }
        bound_ = carry(static_cast<Node *>(llast(inner.outputs)));
        nearest_.search = Nearest::Search::AsOf;
    } else if (std::optional<Tie> distance = distance_tie(*ties_, sorted, clause)) {
        searched_.push_back(carry(distance->outer));
        inner.outputs = list_make1(distance->inner);
        nearest_.search = Nearest::Search::Distance;
        nearest_.distance = distance->comparison;
    }
}

/// The pairs of a stored answer and an inner row that would be in it, or before its end.
Block NearestBuilder::beaten_answers(Stage &stage, const pg::Vector<int> &columns) const {
    List *outer = nearest_.domain[0].outputs;
    Block block = replace_vars(stage.input[0], [&](const Var *var) {
        return var->varno == 1 ? column(stage.columns, pg::intern(outer, moved(var, 0, 0))) : nullptr;
    });
    block.inputs[0] = scan_of(&stage).inputs[0];
    block.conditions = lappend(block.conditions, column(stage.columns, stage.columns.size() - 1));
    if (order_) {
        const auto *clause = linitial_node(SortGroupClause, order_);
        int sorted = nearest_.keys + column_of(clause);
        Node *is_past = pg::compare(clause->sortop, column(stage.columns, columns[sorted]),
                                    pg::nth(block.outputs, sorted), stage.columns[columns[sorted]].collation);
        Node *is_full = column(stage.columns, stage.columns.size() - 2);
        block.conditions =
            lappend(block.conditions, pg::boolean_test(pg::all_of(list_make2(is_full, is_past)), IS_NOT_TRUE));
    }
    block.outputs = list_concat(vars_for(stage.columns.span().first(list_length(outer))), block.outputs);
    return block;
}

void NearestBuilder::add_search(Stage &stage, const pg::Vector<int> &columns) {
    if (nearest_.search == Nearest::Search::Join || !ties_) {
        nearest_.probes = {beaten_answers(stage, columns)};
        return;
    }
    List *read = NIL;
    pg::each_node(rows_.expressions(), [&](Node *node, int) {
        if (IsA(node, Var) && castNode(Var, node)->varlevelsup == 0)
            read = list_append_unique(read, node);
    });
    ties_->inner.outputs = list_concat(ties_->inner.outputs, read);
    nearest_.probes = {ties_->inner};
    nearest_.bound = columns[nearest_.keys + bound_];
    nearest_.point = columns[nearest_.keys + searched_.back()];
    if (nearest_.search != Nearest::Search::AsOf)
        return;
    for (int output : searched_) {
        int number = columns[nearest_.keys + output];
        SortGroupClause *clause = pg::clause_for(pg::default_clause(stage.columns[number].type), number + 1);
        const auto *sorted = linitial_node(SortGroupClause, order_);
        // Away from an inner row lie the outer rows that take it.
        if (output == searched_.back() && is_ascending(sorted, pg::nth(rows_.outputs, column_of(sorted)))) {
            pg::reverse(clause);
            clause->nulls_first = false;
        }
        stage.ordering.clauses = lappend(stage.ordering.clauses, clause);
    }
    stage.ordering.keys = searched_.size() - 1;
}

Block NearestBuilder::build(int64 count, int64 offset) {
    int width = list_length(rows_.outputs);
    prepare_search();
    Linear joined = {rows_};
    Correlation correlation = by_domain(frame_, joined, true);
    const Block &block = joined[0];
    auto reads_inner = [](const void *expression) {
        return pg::any_node(expression,
                            [](Node *node, int) { return IsA(node, Var) && castNode(Var, node)->varno != 1; });
    };

    // The keys and the searched values go with the outer row, so that an empty answer has them too.
    Block domain = {{block.inputs[0]}};
    pg::each_node(block.expressions(), [&](Node *node, int) {
        if (IsA(node, Var) && castNode(Var, node)->varno == 1)
            pg::intern(domain.outputs, moved(castNode(Var, node), 0, 0));
    });
    nearest_.outer_columns = list_length(domain.outputs);
    nearest_.keys = correlation.keys.size();
    for (Node *condition : pg::each<Node>(block.conditions))
        if (!reads_inner(condition))
            domain.conditions = lappend(domain.conditions, condition);
    pg::Vector<int> columns;
    for (int output = 0; output < list_length(block.outputs); output++)
        if (output < nearest_.keys || searched_.contains(output - nearest_.keys))
            pg::intern(domain.outputs, pg::nth(block.outputs, output));
    List *all = list_copy(domain.outputs);
    for (Node *output : pg::each<Node>(block.outputs))
        columns.push_back(pg::intern(all, output));

    pg::Vector<pg::ColumnType> types = pg::types_of(all);
    types.append(std::array<pg::ColumnType, 2>{{{BOOLOID}, {BOOLOID}}});
    Stage *stage = frame_.add_stage(Stage::Kind::Nearest, joined, types);
    nearest_.domain = {domain};
    for (int index = list_length(domain.outputs); index < list_length(all); index++)
        nearest_.answer.push_back(columns.index_of(index));
    nearest_.order = shifted(order_, nearest_.keys);
    nearest_.count = count;
    nearest_.offset = offset;
    nearest_.key_columns.append(columns.span().first(nearest_.keys));
    add_search(*stage, columns);
    stage->nearest = nearest_;

    Block found = scan_of(stage);
    List *stored = std::exchange(found.outputs, NIL), *outputs = NIL;
    for (int index : columns)
        outputs = lappend(outputs, list_nth(stored, index));
    found.conditions =
        lappend(castNode(List, substitute(pg::node(correlation.match), outputs)), list_nth(stored, types.size() - 2));
    found.outputs = list_copy_head(list_copy_tail(outputs, nearest_.keys), width);
    return found;
}

} // namespace

std::optional<Block> nearest_rows(const Frame &frame, const Linear &rows, List *order, int64 count, int64 offset) {
    if (rows.size() != 1 || !is_correlated(rows) || is_tied_by_equalities(rows))
        return std::nullopt;
    return NearestBuilder(frame, project(rows, vars_for(types_of(rows).span()))[0], order).build(count, offset);
}

bool is_as_of(const Linear &rows, List *order) {
    std::optional<Ties> ties = rows.size() == 1 ? Ties::of(rows[0]) : std::nullopt;
    const auto *clause = linitial_node(SortGroupClause, order);
    return ties && starting_tie(*ties, pg::nth(rows[0].outputs, column_of(clause)), clause);
}

} // namespace trickle::plan
