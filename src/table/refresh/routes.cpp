#include "table/refresh/routes.hpp"

#include "plan/dependencies/relations.hpp"
#include "plan/rewrites/prefilter.hpp"
#include "plan/stages/calls.hpp"
#include "pg/fence.hpp"

namespace trickle::table {

namespace {

constexpr int max_values = 100;

/// For `column = value` and `column = ANY (values)`, where equal values have the same bytes.
feed::Route route_for_equality(Oid comparison, Oid collation, Node *column, Node *wanted, bool is_array) {
    const auto *var = reinterpret_cast<Var *>(pg::strip_relabels(column));
    const Const *value = IsA(var, Var) ? plan::constant(wanted) : nullptr;
    if (value == nullptr || collation != var->varcollid || getBaseType(var->vartype) == BPCHAROID ||
        !pg::equal_means_identical({var->vartype, var->vartypmod, var->varcollid}) ||
        pg::own_strategy(comparison, var->vartype) != BTEqualStrategyNumber)
        return {};
    Datum one = value->constvalue, *values = &one;
    bool is_null = false, *nulls = &is_null;
    int count = 1;
    const TypeCacheEntry *own = lookup_type_cache(var->vartype, 0);
    if (is_array) {
        const TypeCacheEntry *element = lookup_type_cache(ARR_ELEMTYPE(DatumGetArrayTypeP(one)), 0);
        deconstruct_array(DatumGetArrayTypeP(one), element->type_id, element->typlen, element->typbyval,
                          element->typalign, &values, &nulls, &count);
    }
    // An integer of another width is cut to the column's, which can only make it match more.
    feed::Route route;
    for (int i = 0; i < count && count <= max_values; i++)
        if (!nulls[i])
            route.push_back(feed::RouteValue::of(var->varattno, values[i], own->typlen, own->typbyval));
    return route;
}

feed::Route route_for(Node *condition) {
    check_stack_depth();
    feed::Route route;
    if (const auto *test = reinterpret_cast<OpExpr *>(condition);
        is_opclause(condition) && list_length(test->args) == 2)
        for (int side : {0, 1})
            route.append(route_for_equality(test->opno, test->inputcollid, pg::nth(test->args, side),
                                            pg::nth(test->args, 1 - side), false));
    if (const auto *test = reinterpret_cast<ScalarArrayOpExpr *>(condition);
        IsA(condition, ScalarArrayOpExpr) && test->useOr)
        return route_for_equality(test->opno, test->inputcollid, pg::nth(test->args, 0), pg::nth(test->args, 1), true);
    if (!is_andclause(condition) && !is_orclause(condition))
        return route;

    for (int arms = 0; Node * argument : pg::each<Node>(castNode(BoolExpr, condition)->args)) {
        feed::Route own = route_for(argument);
        auto is_in = [](feed::Route other) {
            return [other](feed::RouteValue value) {
                return std::ranges::count(other, value.column, &feed::RouteValue::column) > 0;
            };
        };
        // An OR asks something of a column only if all its arms do.
        if (is_orclause(condition) && arms++ > 0) {
            own.keep_if(is_in(route));
            route.keep_if(is_in(own));
        }
        route.append(own);
    }
    return route;
}

} // namespace

pg::Vector<feed::Route> routes_of(const plan::Circuit &circuit) {
    pg::Vector<feed::Route> routes;
    for (const plan::Source &source : circuit.sources) {
        Node *condition = plan::prefilter_for(circuit, source);
        feed::Route &route = routes.push_back({});
        // A constant may fail to evaluate, on which no row has yet depended.
        if (condition)
            pg::attempt_on_data([&] { route = route_for(condition); });
    }
    return routes;
}

feed::Route route_in(const feed::Route &route, const plan::Source &source, Oid table) {
    std::optional<pg::Vector<int>> columns = plan::columns_in(source, table);
    feed::Route own;
    for (feed::RouteValue value : columns ? route : feed::Route())
        own.push_back({(*columns)[value.column - 1], value.hash});
    own.sort_distinct();
    return own;
}

} // namespace trickle::table
