#include "plan/stages/calls.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"

extern "C" {
#include "catalog/pg_aggregate.h"
#include "catalog/pg_operator.h"
}

namespace trickle::plan {

Node *less_than(Node *left, Node *right) {
    return pg::compare(Int8LessOperator, left, right, InvalidOid);
}

Node *at_most(Node *left, Node *right) {
    return pg::compare(get_negator(get_commutator(Int8LessOperator)), left, right, InvalidOid);
}

Aggref *call_aggregate(Oid function, Oid result_type, List *arguments) {
    Aggref *call = makeNode(Aggref);
    call->aggfnoid = function;
    call->aggtype = result_type;
    call->aggkind = AGGKIND_NORMAL;
    call->aggsplit = AGGSPLIT_SIMPLE;
    call->aggno = call->aggtransno = call->location = -1;
    for (Node *argument : pg::each<Node>(arguments)) {
        auto number = static_cast<AttrNumber>(list_length(call->args) + 1);
        call->args = lappend(call->args, makeTargetEntry(pg::expr(argument), number, nullptr, false));
        call->aggargtypes = lappend_oid(call->aggargtypes, exprType(argument));
    }
    return call;
}

List *arguments_of(const Aggref *aggregate) {
    List *arguments = NIL;
    for (TargetEntry *entry : pg::each<TargetEntry>(aggregate->args))
        if (!entry->resjunk)
            arguments = lappend(arguments, entry->expr);
    return arguments;
}

WindowFunc *call_window(Oid function) {
    WindowFunc *call = makeNode(WindowFunc);
    call->winfnoid = function;
    call->wintype = INT8OID;
    call->location = -1;
    return call;
}

bool is_rank(const WindowFunc *function) {
    return function->winfnoid == F_ROW_NUMBER || function->winfnoid == F_RANK_ || function->winfnoid == F_DENSE_RANK_;
}

Node *as_numeric(Node *value) {
    Oid type = getBaseType(exprType(value));
    Oid cast = type == INT2OID ? F_NUMERIC_INT2 : type == INT4OID ? F_NUMERIC_INT4 : F_NUMERIC_INT8;
    return type == NUMERICOID ? value : pg::call(cast, NUMERICOID, list_make1(value));
}

const Const *constant(Node *expression) {
    bool is_open = pg::any_node(expression, [](Node *node, int) { return IsA(node, Var) || IsA(node, SubLink); });
    const auto *value = reinterpret_cast<Const *>(is_open ? nullptr : eval_const_expressions(nullptr, expression));
    return value && IsA(value, Const) && !value->constisnull ? value : nullptr;
}

std::optional<int64> constant_integer(Node *expression) {
    const Const *value = constant(expression);
    if (value == nullptr)
        return std::nullopt;
    return value->constlen == sizeof(int64)   ? DatumGetInt64(value->constvalue)
           : value->constlen == sizeof(int32) ? DatumGetInt32(value->constvalue)
                                              : DatumGetInt16(value->constvalue);
}

Node *call_private(const char *function, std::initializer_list<Oid> argument_types, Oid result_type, List *arguments) {
    return pg::call(pg::find_function(pg::store_schema, function, argument_types), result_type, arguments);
}

Node *image_of(Node *value) {
    return call_private("image", {ANYOID}, BYTEAOID, list_make1(value));
}

Node *key_hash(List *values, const pg::Vector<SortGroupClause *> &keys) {
    List *arguments = list_make1(pg::bool_const(true));
    for (int key = 0; key < std::min(keys.size(), FUNC_MAX_ARGS - 1); key++)
        if (keys[key]->eqop == lookup_type_cache(exprType(pg::nth(values, key)), TYPECACHE_EQ_OPR)->eq_opr)
            arguments = lappend(arguments, list_nth(values, key));
    return call_private("key_hash", {ANYOID}, INT8OID, arguments);
}

Oid row_hash_function() {
    return pg::find_function("trickle", "row_hash", {ANYOID});
}

Node *row_hash(List *values) {
    return pg::call(row_hash_function(), INT8OID, list_copy_head(values, FUNC_MAX_ARGS));
}

} // namespace trickle::plan
