#include "plan/stages/tree.hpp"

#include "plan/stages/aggregate.hpp"
#include "plan/stages/calls.hpp"
#include "plan/rewrites/inline.hpp"
#include "plan/stages/block.hpp"

extern "C" {
#include "catalog/pg_aggregate.h"
}

namespace trickle::plan {

namespace {

using Kind = Tree::Result::Kind;

/// Each place is looked up on its own.
constexpr int max_slice = 100;

std::optional<Tree::Result> by_subscripts(const SubscriptingRef *subscripts) {
    if (list_length(subscripts->refupperindexpr) != 1)
        return std::nullopt;
    int64 last = constant_integer(pg::nth(subscripts->refupperindexpr, 0)).value_or(0);
    Node *lower = subscripts->reflowerindexpr ? pg::nth(subscripts->reflowerindexpr, 0) : nullptr;
    int64 first = !subscripts->reflowerindexpr ? last : lower ? constant_integer(lower).value_or(0) : 1;
    if (first < 1 || last < first || last - first >= max_slice)
        return std::nullopt;
    return Tree::Result{.kind = subscripts->reflowerindexpr ? Kind::Slice : Kind::Place,
                        .first = static_cast<int>(first),
                        .last = static_cast<int>(last)};
}

/// The server raises for any other.
bool are_fractions(const Const *value) {
    Datum *items = const_cast<Datum *>(&value->constvalue);
    bool *nulls = nullptr;
    int count = 1;
    if (value->consttype == FLOAT8ARRAYOID)
        deconstruct_array(DatumGetArrayTypeP(value->constvalue), FLOAT8OID, sizeof(double), true, TYPALIGN_DOUBLE,
                          &items, &nulls, &count);
    for (int i = 0; i < count; i++)
        if (double fraction = DatumGetFloat8(items[i]); !(nulls && nulls[i]) && !(fraction >= 0 && fraction <= 1))
            return false;
    return true;
}

std::optional<Tree::Result> by_ordered_set(const Aggref *aggregate) {
    std::string_view name = aggregate->aggfnoid < FirstGenbkiObjectId ? get_func_name(aggregate->aggfnoid) : "";
    if (name == "mode")
        return Tree::Result{Kind::Mode};
    const Const *fractions = name.starts_with("percentile_") ? constant(pg::nth(aggregate->aggdirectargs, 0)) : nullptr;
    if (fractions == nullptr || !are_fractions(fractions))
        return std::nullopt;
    return Tree::Result{.kind = name == "percentile_cont" ? Kind::Continuous : Kind::Discrete, .fractions = fractions};
}

std::optional<Tree::Result> by_state(const Aggref *aggregate) {
    List *arguments = arguments_of(aggregate);
    std::optional<Aggregate> parts = Aggregate::of(aggregate->aggfnoid, arguments, aggregate->inputcollid);
    if (!parts)
        return std::nullopt;
    // The server's own with such a state collect their rows, and so do those that return a long value of the kind
    // that they take. Their results cost as much as reading the group.
    bool collects = aggregate->aggfnoid < FirstGenbkiObjectId ||
                    (get_typlen(aggregate->aggtype) < 0 && list_member_oid(aggregate->aggargtypes, aggregate->aggtype));
    if (parts->has_internal_state() ? collects || !OidIsValid(parts->serialize)
                                    : !can_store(std::array{pg::ColumnType::of(pg::node(parts->initial))}))
        return std::nullopt;
    return Tree::Result{
        .kind = Kind::Aggregate, .aggregate = pg::make<Aggregate>(*parts), .is_ordered = aggregate->aggorder != NIL};
}

std::optional<Tree::Result> result_for(Node *value) {
    const Aggref *aggregate = aggregate_in(value);
    List *stored = list_make1(value);
    for (const TargetEntry *argument : pg::each<TargetEntry>(aggregate->args))
        stored = lappend(stored, argument->expr);
    if (!can_store(pg::types_of(stored).span()) || !pg::may_execute(aggregate->aggfnoid, GetUserId()))
        return std::nullopt;
    return IsA(value, SubscriptingRef)            ? by_subscripts(castNode(SubscriptingRef, value))
           : aggregate->aggkind != AGGKIND_NORMAL ? by_ordered_set(aggregate)
                                                  : by_state(aggregate);
}

/// What the aggregate sorts by, and clauses that refer to those from 1.
struct Order {
    List *values = NIL, *clauses = NIL;

    void add(Node *value, const SortGroupClause *clause) {
        values = lappend(values, value);
        clauses = lappend(clauses, pg::clause_for(clause, list_length(values)));
    }
    static Order of(const Aggref *aggregate) {
        Order order;
        for (SortGroupClause *clause : pg::each<SortGroupClause>(aggregate->aggorder))
            order.add(get_sortgroupclause_expr(clause, aggregate->args), clause);
        return order;
    }
};

bool is_ordered_set(Node *value) {
    return aggregate_in(value)->aggkind != AGGKIND_NORMAL;
}

} // namespace

Aggref *aggregate_in(Node *value) {
    if (IsA(value, Aggref))
        return castNode(Aggref, value);
    const auto *subscripts = reinterpret_cast<SubscriptingRef *>(value);
    if (!IsA(value, SubscriptingRef) || !IsA(subscripts->refexpr, Aggref))
        return nullptr;
    auto *array = castNode(Aggref, subscripts->refexpr);
    return array->aggfnoid == F_ARRAY_AGG_ANYNONARRAY && array->aggorder && by_subscripts(subscripts) ? array : nullptr;
}

Node *value_at(Node *value, List *keys, List *order, int64 place) {
    pg::ColumnType type = pg::ColumnType::of(value);
    if (!OidIsValid(get_array_type(type.type)) || type_is_array_domain(type.type) || std::abs(place) > PG_INT32_MAX)
        return nullptr;
    Aggref *array = call_aggregate(F_ARRAY_AGG_ANYNONARRAY, get_array_type(type.type), list_make1(value));
    array->aggcollid = array->inputcollid = type.collation;
    for (int i = 0; SortGroupClause * clause : pg::each<SortGroupClause>(place < 0 ? reversed(order) : order)) {
        TargetEntry *key = makeTargetEntry(pg::expr(pg::nth(keys, i)), static_cast<AttrNumber>(i + 2), nullptr, true);
        key->ressortgroupref = ++i;
        array->args = lappend(array->args, key);
        array->aggorder = lappend(array->aggorder, pg::clause_for(clause, i));
    }
    SubscriptingRef *item = makeNode(SubscriptingRef);
    item->refcontainertype = array->aggtype;
    item->refelemtype = item->refrestype = type.type;
    item->reftypmod = -1;
    item->refcollid = type.collation;
    item->refupperindexpr =
        list_make1(makeConst(INT4OID, -1, InvalidOid, sizeof(int32), Int32GetDatum(std::abs(place)), false, true));
    item->refexpr = pg::expr(array);
    return pg::node(item);
}

Node *with_ends_as_places(Node *value) {
    const auto *call = reinterpret_cast<Aggref *>(value);
    List *arguments =
        IsA(value, Aggref) && call->aggorder && !call->aggdistinct && call->aggfnoid >= FirstNormalObjectId
            ? arguments_of(call)
            : NIL;
    std::optional<Aggregate> parts =
        list_length(arguments) == 1 ? Aggregate::of(call->aggfnoid, arguments, call->inputcollid) : std::nullopt;
    if (!parts || OidIsValid(parts->final) || !parts->initial->constisnull || !func_strict(parts->transition) ||
        exprType(pg::nth(arguments, 0)) != call->aggtype)
        return value;
    int kept = returned_argument(
        castNode(FuncExpr, parts->transition_call(lcons(parts->initial, list_copy(parts->arguments)))));
    Order order = Order::of(call);
    Node *argument = pg::with_collation(pg::nth(arguments, 0), call->aggcollid);
    Node *end = kept > 0 ? value_at(argument, order.values, order.clauses, kept == 1 ? 1 : -1) : nullptr;
    if (end)
        aggregate_in(end)->aggfilter =
            pg::expr(make_and_qual(pg::node(call->aggfilter), pg::null_test(argument, IS_NOT_NULL)));
    return end ? end : value;
}

bool fits_tree(Node *value) {
    return result_for(value).has_value();
}

bool can_share_tree(Node *one, Node *other) {
    const Aggref *a = aggregate_in(one), *b = aggregate_in(other);
    Order first = Order::of(a), second = Order::of(b);
    if (nodeTag(one) != nodeTag(other) || is_ordered_set(one) != is_ordered_set(other) ||
        !equal(first.values, second.values))
        return false;
    if (IsA(one, SubscriptingRef))
        return equal(first.clauses, second.clauses) || equal(reversed(first.clauses), second.clauses);
    return equal(first.clauses, second.clauses) && (first.values || equal(a->args, b->args));
}

Block tree_stage(const Frame &frame, const Linear &rows, const pg::Vector<SortGroupClause *> &keys, List *values) {
    const Aggref *first = aggregate_in(pg::nth(values, 0));
    Order order = Order::of(first);
    // Any order will do then, but one that the server can sort by fills the tree from left to right.
    if (List *arguments = arguments_of(first); order.values == NIL) {
        SortGroupClause *own =
            list_length(arguments) == 1 ? pg::default_clause(exprType(pg::nth(arguments, 0))) : nullptr;
        bool is_sortable = own && OidIsValid(own->sortop);
        order.add(is_sortable ? pg::nth(arguments, 0) : row_hash(lcons(pg::bool_const(true), arguments)),
                  is_sortable ? own : pg::default_clause(INT8OID));
    }

    pg::Vector<pg::ColumnType> types = types_of(rows), columns;
    List *entry = list_copy(order.values);
    Tree tree = {.order = shifted(order.clauses, keys.size())};
    for (int key = 0; key < keys.size(); key++) {
        columns.push_back(types[key]);
        tree.shown_keys.push_back(
            pg::equal_means_identical(types[key]) ? -1 : keys.size() + pg::intern(entry, column(types, key)));
    }
    for (Node *value : pg::each<Node>(values)) {
        Tree::Result &result = tree.results.push_back(result_for(value).value_or(Tree::Result{}));
        result.is_from_end =
            IsA(value, SubscriptingRef) && !equal(Order::of(aggregate_in(value)).clauses, order.clauses);
        for (Node *argument : pg::each<Node>(arguments_of(aggregate_in(value))))
            result.arguments.push_back(keys.size() + pg::intern(entry, argument));
        columns.push_back(pg::ColumnType::of(value));
    }
    columns.push_back({BOOLOID});

    Linear input =
        is_ordered_set(pg::nth(values, 0)) ? filter(rows, pg::null_test(pg::nth(entry, 0), IS_NOT_NULL)) : rows;
    Stage *stage = frame.add_stage(
        Stage::Kind::Tree, project(input, list_concat(vars_for(types.span().first(keys.size())), entry)), columns);
    stage->fold.keys = keys;
    stage->tree = tree;
    for (int i = 0; i < list_length(values); i++)
        stage->names[keys.size() + i] = get_func_name(aggregate_in(pg::nth(values, i))->aggfnoid);

    Block block = scan_of(stage);
    block.conditions = list_make1(llast(block.outputs));
    block.outputs = list_delete_last(block.outputs);
    return block;
}

} // namespace trickle::plan
