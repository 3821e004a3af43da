// Window functions. One that reads a bounded frame, or runs on from the row before, goes to a window stage. One that
// reads its whole partition is a GROUP BY and a join. Any other is evaluated again for each changed partition.
#include "plan/clauses/correlation.hpp"
#include "plan/clauses/grouping.hpp"
#include "plan/stages/calls.hpp"
#include "plan/stages/fold.hpp"
#include "plan/stages/keyed.hpp"
#include "plan/stages/tree.hpp"
#include "plan/clauses/aggregates.hpp"
#include "plan/stages/block.hpp"

namespace trickle::plan {

namespace {

constexpr int whole_frame = FRAMEOPTION_START_UNBOUNDED_PRECEDING | FRAMEOPTION_END_UNBOUNDED_FOLLOWING;

bool has_frame(const WindowClause *clause, int options) {
    return (clause->frameOptions & (options | FRAMEOPTION_EXCLUSION)) == options;
}

WindowCall with_frame(const WindowCall &call, WindowFunc *function, List *order, int options) {
    WindowClause *clause = makeNode(WindowClause);
    clause->partitionClause = call.clause->partitionClause;
    clause->orderClause = order;
    clause->frameOptions = options;
    return {clause, function};
}

Aggref *as_aggregate(const WindowFunc *function) {
    Aggref *call = call_aggregate(function->winfnoid, function->wintype, function->args);
    call->aggcollid = function->wincollid;
    call->inputcollid = function->inputcollid;
    call->aggfilter = function->aggfilter;
    call->aggstar = function->winstar;
    return call;
}

bool is_folded(const WindowFunc *function) {
    pg::Vector<Measure> unused;
    return function->winagg && fold_aggregate(as_aggregate(function), unused);
}

/// Whether the order of its rows makes no difference, not even to its last digit.
bool is_commutative(const WindowFunc *function) {
    return is_folded(function) && function->wintype != FLOAT4OID && function->wintype != FLOAT8OID;
}

/// The functions of one PARTITION BY, and how each is worked out.
class Partitioning {
  public:
    Partitioning(const Frame &frame, const Linear &rows, const Tiebreak &tiebreak)
        : frame_(frame), rows_(rows), types_(types_of(rows)), tiebreak_(tiebreak) {}

    /// The rows with the value of each call as a further output.
    Linear add(const pg::Vector<WindowCall> &calls);

  private:
    struct Part {
        /// Either this, or an aggregate of the whole partition.
        WindowCall call;
        Node *total;
        bool is_keyed;
        /// Once it is among the rows' outputs.
        int output = -1;
    };

    /// In the expressions that this and the following return, part i is column i.
    Node *add_part(Part part) {
        parts_.push_back(part);
        return pg::ColumnType::of(part.total ? part.total : pg::node(part.call.function)).var(1, parts_.size());
    }
    Node *in_order(const WindowCall &call) {
        // A hash would put a new row among the old ones, and people number rows in no order to tell them apart.
        bool has_order = tiebreak_.key || call.clause->orderClause;
        return has_order && is_framed_or_running(call, types_) ? add_part({call}) : nullptr;
    }
    Node *by_size(const WindowCall &call);
    Node *of_partition(const WindowCall &call);
    Node *backwards(const WindowCall &call);
    Node *take_apart(const WindowCall &call);

    void add_ordered(List *order, bool is_keyed);
    void add_totals(const Linear &all, const pg::Vector<int> &keys, const pg::Vector<SortGroupClause *> &clauses);

    const Frame &frame_;
    Linear rows_;
    pg::Vector<pg::ColumnType> types_;
    Tiebreak tiebreak_;
    pg::Vector<Part> parts_;
};

/// The functions that relate a row's place to the size of its partition.
Node *Partitioning::by_size(const WindowCall &call) {
    Oid function = call.function->winfnoid;
    std::optional<int64> tiles = function == F_NTILE ? constant_integer(pg::nth(call.function->args, 0)) : 0;
    if (function != F_PERCENT_RANK_ && function != F_CUME_DIST_ && tiles.value_or(0) <= 0)
        return nullptr;
    WindowFunc *counter = call_window(function == F_NTILE        ? F_ROW_NUMBER
                                      : function == F_CUME_DIST_ ? F_COUNT_
                                                                 : F_RANK_);
    counter->winagg = counter->winstar = function == F_CUME_DIST_;
    Node *place = in_order(with_frame(call, counter, call.clause->orderClause, FRAMEOPTION_DEFAULTS));
    if (place == nullptr)
        return nullptr;

    Aggref *count = call_aggregate(F_COUNT_, INT8OID, NIL);
    count->aggstar = true;
    Node *size = add_part({.total = pg::node(count)});
    if (function == F_NTILE)
        return call_private("tile", {INT8OID, INT8OID, INT8OID}, INT4OID,
                            list_make3(place, size, pg::int8_const(tiles.value_or(1))));
    if (function == F_PERCENT_RANK_) {
        auto less_one = [](Node *number) { return pg::call(F_INT8MI, INT8OID, list_make2(number, pg::int8_const(1))); };
        place = less_one(place);
        size = pg::call(F_INT8LARGER, INT8OID, list_make2(less_one(size), pg::int8_const(1)));
    }
    auto as_float = [](Node *number) { return pg::call(F_FLOAT8_INT8, FLOAT8OID, list_make1(number)); };
    return pg::call(F_FLOAT8DIV, FLOAT8OID, list_make2(as_float(place), as_float(size)));
}

Node *Partitioning::of_partition(const WindowCall &call) {
    const WindowClause *clause = call.clause;
    const WindowFunc *function = call.function;
    bool all_are_peers = clause->orderClause == NIL &&
                         !(clause->frameOptions & (FRAMEOPTION_ROWS | FRAMEOPTION_EXCLUSION)) && !clause->startOffset &&
                         !clause->endOffset;
    if (!has_frame(clause, whole_frame) && !all_are_peers)
        return nullptr;
    if (clause->orderClause == NIL ? is_folded(function) : is_commutative(function))
        return add_part({.total = pg::node(as_aggregate(function))});

    std::optional<int64> place = function->winfnoid == F_FIRST_VALUE  ? 1
                                 : function->winfnoid == F_LAST_VALUE ? -1
                                 : function->winfnoid == F_NTH_VALUE  ? constant_integer(pg::nth(function->args, 1))
                                                                      : std::nullopt;
    if (!place || (function->winfnoid == F_NTH_VALUE && *place <= 0) || clause->orderClause == NIL)
        return nullptr;
    // Ties fall as they do in a window stage.
    List *keys = NIL, *order = list_copy(clause->orderClause);
    for (const SortGroupClause *own : pg::each<SortGroupClause>(order))
        keys = lappend(keys, column(types_, column_of(own)));
    for (int index : tiebreak_.key.value_or(pg::Vector<int>{-1})) {
        keys = lappend(keys, index >= 0 ? column(types_, index) : tiebreak_.hash(types_));
        order = lappend(order, pg::default_clause(exprType(static_cast<Node *>(llast(keys)))));
    }
    Node *value = value_at(pg::nth(function->args, 0), keys, order, *place);
    return value ? pg::with_collation(add_part({.total = value}), function->wincollid) : nullptr;
}

/// A frame from the current row's peers to the end is a running one in the opposite order.
Node *Partitioning::backwards(const WindowCall &call) {
    bool is_by_rows = call.clause->frameOptions & FRAMEOPTION_ROWS;
    auto is_ordered_by = [&](int index) {
        return std::ranges::any_of(
            pg::each<SortGroupClause>(list_concat_copy(call.clause->partitionClause, call.clause->orderClause)),
            [&](const SortGroupClause *clause) { return column_of(clause) == index; });
    };
    if (!has_frame(call.clause, FRAMEOPTION_START_CURRENT_ROW | FRAMEOPTION_END_UNBOUNDED_FOLLOWING) ||
        !is_commutative(call.function) ||
        (is_by_rows && !(tiebreak_.key && std::ranges::all_of(*tiebreak_.key, is_ordered_by))))
        return nullptr;
    return in_order(with_frame(call, call.function, reversed(call.clause->orderClause), FRAMEOPTION_DEFAULTS));
}

Node *Partitioning::take_apart(const WindowCall &call) {
    for (auto way :
         {&Partitioning::of_partition, &Partitioning::by_size, &Partitioning::backwards, &Partitioning::in_order})
        if (Node *value = (this->*way)(call))
            return value;
    return nullptr;
}

/// Adds the parts that are keyed, or else those in this order.
void Partitioning::add_ordered(List *order, bool is_keyed) {
    pg::Vector<WindowCall> calls;
    int width = list_length(rows_[0].outputs);
    for (Part &part : parts_)
        if (!part.total && part.is_keyed == is_keyed && (is_keyed || equal(part.call.clause->orderClause, order))) {
            part.output = width + calls.size();
            calls.push_back(part.call);
        }
    Block *in_order = is_keyed ? nullptr
                               : pg::make<Block>(make_window_stage(frame_.add_stage(Stage::Kind::Window, {}, {}), rows_,
                                                                   calls, tiebreak_));
    bool are_ranks = std::ranges::all_of(calls, [](const WindowCall &call) { return is_rank(call.function); });
    rows_ =
        is_keyed || are_ranks ? keyed_windows(frame_, rows_, calls, "window functions", in_order) : Linear{*in_order};
}

/// Joins to the rows the totals of `all`, which has the same partitions. `keys` are the numbers of outputs.
void Partitioning::add_totals(const Linear &all, const pg::Vector<int> &keys,
                              const pg::Vector<SortGroupClause *> &clauses) {
    pg::Vector<pg::ColumnType> types = types_of(all);
    List *outputs = NIL, *totals = NIL;
    for (int key : keys)
        outputs = lappend(outputs, column(types, key));
    int width = list_length(rows_[0].outputs);
    for (Part &part : parts_)
        if (part.total)
            part.output = width + pg::intern(totals, over_columns(frame_, part.total, outputs));
    Block groups = group_rows(frame_, project(all, outputs), clauses, totals);

    Linear joined;
    for (const Block &block : rows_) {
        Block own = replace_vars(groups, [&](const Var *var) { return moved(var, block.inputs.size(), 0); });
        List *match = NIL;
        for (int i = 0; i < keys.size(); i++) {
            Node *theirs = pg::nth(own.outputs, i), *ours = pg::nth(block.outputs, keys[i]);
            match = lappend(match, i == 0 ? pg::compare(clauses[i]->eqop, theirs, ours, InvalidOid)
                                          : pg::equal_or_both_null(clauses[i], theirs, ours));
        }
        // The hash leads to the rows. The keys only settle its collisions, and must not sway the planner's estimate.
        if (match) {
            own.inputs[0].is_lookup = true;
            own.inputs[0].match =
                list_make2(linitial(match), pg::coalesce(pg::all_of(list_copy_tail(match, 1)), pg::bool_const(false)));
        }
        joined
            .push_back({block.inputs.copy(), list_copy(block.conditions),
                        list_concat_copy(block.outputs, list_copy_tail(own.outputs, keys.size()))})
            .inputs.append(own.inputs);
    }
    rows_ = joined;
}

Linear Partitioning::add(const pg::Vector<WindowCall> &calls) {
    // Functions of one order must see its ties fall the same way, so they are all keyed if one is.
    List *keyed_orders = NIL, *values = NIL, *orders = NIL;
    for (const WindowCall &call : calls)
        if (take_apart(call) == nullptr)
            keyed_orders = lappend(keyed_orders, call.clause->orderClause);
    parts_ = {};
    for (const WindowCall &call : calls)
        values = lappend(values, list_member(keyed_orders, call.clause->orderClause) ? add_part({call, nullptr, true})
                                                                                     : take_apart(call));
    for (const Part &part : parts_)
        if (!part.total && !part.is_keyed)
            pg::intern(orders, pg::node(part.call.clause->orderClause));

    bool has_totals = std::ranges::any_of(parts_, &Part::total);
    pg::Vector<int> keys;
    pg::Vector<SortGroupClause *> clauses;
    List *key_values = NIL;
    for (SortGroupClause *clause : pg::each<SortGroupClause>(has_totals ? calls[0].clause->partitionClause : NIL)) {
        key_values = lappend(key_values, column(types_, keys.push_back(column_of(clause))));
        clauses.push_back(clause);
    }
    if (key_values) {
        rows_ = project(rows_, lappend(vars_for(types_.span()), key_hash(key_values, clauses)));
        keys.insert(0, types_.size());
        clauses.insert(0, pg::default_clause(INT8OID));
        if (orders == NIL && keyed_orders == NIL)
            rows_ = store(frame_, rows_);
    }

    Linear all = rows_;
    if (keyed_orders)
        add_ordered(NIL, true);
    for (List *order : pg::each<List>(orders))
        add_ordered(order, false);
    if (has_totals)
        add_totals(all, keys, clauses);

    pg::Vector<pg::ColumnType> types = types_of(rows_);
    return project(rows_, list_concat(vars_for(types_.span()), pg::rewrite(values, [&](Node *node) {
                                          return IsA(node, Var)
                                                     ? column(types, parts_[castNode(Var, node)->varattno - 1].output)
                                                     : nullptr;
                                      })));
}

/// The rows with the value of each call as a further output.
Linear add_windows(const Frame &frame, Linear rows, const pg::Vector<WindowCall> &given) {
    // The keys of the correlation go first among the outputs, and in each PARTITION BY.
    Correlation correlation = decorrelate(frame, rows);
    int keys = correlation.keys.size(), width = list_length(rows[0].outputs);
    List *columns = list_copy_tail(vars_for(types_of(rows).span()), keys), *partitions = NIL;
    pg::Vector<WindowCall> calls;
    for (const WindowCall &call : given) {
        WindowClause *clause = pg::copy(call.clause);
        clause->orderClause = shifted(clause->orderClause, keys);
        clause->partitionClause = shifted(clause->partitionClause, keys);
        for (int key = 0; key < keys; key++)
            clause->partitionClause =
                list_insert_nth(clause->partitionClause, key, pg::clause_for(correlation.keys[key], key + 1));
        calls.push_back({clause, castNode(WindowFunc, substitute(pg::node(call.function), columns))});
        pg::intern(partitions, pg::node(clause->partitionClause));
    }

    Tiebreak tiebreak = Tiebreak::of(rows);
    pg::Vector<WindowFunc *> added;
    for (List *partition : pg::each<List>(partitions)) {
        pg::Vector<WindowCall> together = calls.copy();
        together.keep_if([&](const WindowCall &call) { return equal(call.clause->partitionClause, partition); });
        for (const WindowCall &call : together)
            added.push_back(call.function);
        rows = Partitioning(frame, rows, tiebreak).add(together);
    }
    for (const WindowCall &call : calls)
        columns = lappend(columns, column(types_of(rows), width + added.index_of(call.function)));
    return project(correlation.match ? filter(rows, pg::all_of(correlation.match)) : rows, columns);
}

} // namespace

List *plan_windows(Frame &frame, List *targets) {
    Query *query = frame.query;
    List *functions = NIL, *carried = NIL;
    pg::each_node(targets, [&](Node *node, int depth) {
        if (depth == 0 && IsA(node, WindowFunc))
            pg::intern(functions, node);
        if (IsA(node, Var) && static_cast<int>(castNode(Var, node)->varlevelsup) == depth)
            over_columns(frame, moved(castNode(Var, node), 0, -depth), carried);
    });
    if (functions == NIL)
        return targets;
    auto carry = [&](List *clauses) {
        List *positions = by_position(query, clauses);
        for (SortGroupClause *clause : pg::each<SortGroupClause>(positions))
            clause->tleSortGroupRef = pg::intern(carried, lift(frame, pg::nth(targets, column_of(clause)))) + 1;
        return positions;
    };

    pg::Vector<WindowCall> calls;
    List *added = NIL;
    for (const WindowClause *original : pg::each<WindowClause>(query->windowClause)) {
        WindowClause *clause = pg::copy(original);
        int calls_before = calls.size();
        for (WindowFunc *function : pg::each<WindowFunc>(functions))
            if (function->winref == original->winref) {
                added = lappend(added, function);
                calls.push_back(
                    {clause, castNode(WindowFunc, over_columns(frame, lift(frame, pg::node(function)), carried))});
            }
        if (calls.size() == calls_before)
            continue;
        clause->name = clause->refname = nullptr;
        clause->partitionClause = carry(original->partitionClause);
        clause->orderClause = carry(original->orderClause);
        List *offsets = list_make2(original->startOffset, original->endOffset);
        if (!equal(lift(frame, pg::node(offsets)), offsets) || has_outer_var(offsets))
            frame.give_up("a window frame whose offset is not a constant");
    }
    if (expression_returns_set(pg::node(carried)))
        frame.give_up("a set-returning function in a window's definition");

    int width = list_length(carried);
    List *columns = frame.restart_with(add_windows(frame, select(frame.scopes, carried), calls), frame.new_entry());
    return pg::rewrite_deep(targets, [&](Node *node, int depth) -> Node * {
        if (depth == 0 && IsA(node, WindowFunc))
            return pg::nth(columns, width + pg::intern(added, node));
        if (IsA(node, Var) && static_cast<int>(castNode(Var, node)->varlevelsup) == depth)
            return moved_up(substitute(over_columns(frame, moved(castNode(Var, node), 0, -depth), carried), columns),
                            depth);
        return nullptr;
    });
}

} // namespace trickle::plan
