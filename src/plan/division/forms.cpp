#include "plan/division/forms.hpp"

namespace trickle::plan {

namespace {

/// Of a type whose forms differ only in trailing zeros, or in the sign of zero.
bool is_fractional(const Node *value) {
    Oid type = getBaseType(exprType(value));
    return type == NUMERICOID || type == FLOAT4OID || type == FLOAT8OID;
}

/// Whether equal numbers give it equal results. Not so a quotient of numerics, whose digits depend on theirs.
bool is_arithmetic(Node *node) {
    constexpr std::array<std::string_view, 16> names = {"+",      "-",      "*",       "floor",       "ceil", "ceiling",
                                                        "round",  "abs",    "int2",    "int4",        "int8", "trunc",
                                                        "float4", "float8", "numeric", "to_timestamp"};
    std::string_view name;
    if (IsA(node, OpExpr) && castNode(OpExpr, node)->opno < FirstGenbkiObjectId)
        name = get_opname(castNode(OpExpr, node)->opno);
    else if (IsA(node, FuncExpr) && castNode(FuncExpr, node)->funcid < FirstGenbkiObjectId)
        name = get_func_name(castNode(FuncExpr, node)->funcid);
    return IsA(node, RelabelType) || std::ranges::count(names, name) > 0 ||
           (name == "/" && exprType(node) != NUMERICOID);
}

/// `form_counts` says that what takes the value may go by its form.
bool may_differ(Node *value, const List *parts, bool form_counts) {
    check_stack_depth();
    if (list_member(parts, value))
        return form_counts && contain_var_clause(value) && !has_one_form(value);
    if (IsA(value, Query))
        return contain_vars_of_level(value, 1) && !std::ranges::all_of(pg::each<Node>(parts), has_one_form);

    bool differs = false;
    pg::rewrite(value, [&](Node *argument) -> Node * {
        if (argument == value || IsA(argument, List) || IsA(argument, CaseWhen))
            return nullptr;
        if (IsA(value, CoalesceExpr))
            differs |= may_differ(argument, parts, form_counts);
        else if (is_arithmetic(value) && is_fractional(argument))
            differs |= may_differ(argument, parts, form_counts && is_fractional(value));
        else
            differs |= may_differ(argument, parts, true);
        return argument;
    });
    return differs;
}

} // namespace

bool has_one_form(const Node *value) {
    TypeCacheEntry *known = lookup_type_cache(getBaseType(exprType(value)), TYPECACHE_BTREE_OPFAMILY);
    Oid test = get_opfamily_proc(known->btree_opf, known->btree_opintype, known->btree_opintype, BTEQUALIMAGE_PROC);
    return known->typtype == TYPTYPE_ENUM ||
           (OidIsValid(test) && (OidIsValid(exprCollation(value)) || !type_is_collatable(known->type_id)) &&
            DatumGetBool(OidFunctionCall1Coll(test, exprCollation(value), known->btree_opintype)));
}

bool tells_forms_apart(Node *key, const List *parts) {
    return may_differ(key, parts, false);
}

} // namespace trickle::plan
