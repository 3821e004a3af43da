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

Node *call_private(const char *function, std::initializer_list<Oid> argument_types, Oid result_type, List *arguments) {
    return pg::call(pg::find_function(pg::store_schema, function, argument_types), result_type, arguments);
}

Node *image_of(Node *value) {
    return call_private("image", {ANYOID}, BYTEAOID, list_make1(value));
}

Oid row_hash_function() {
    return pg::find_function("trickle", "row_hash", {ANYOID});
}

Node *row_hash(List *values) {
    return pg::call(row_hash_function(), INT8OID, list_copy_head(values, FUNC_MAX_ARGS));
}

} // namespace trickle::plan
