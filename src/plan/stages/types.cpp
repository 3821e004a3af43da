#include "plan/stages/types.hpp"

extern "C" {
#include "utils/float.h"
#include "parser/parse_coerce.h"
}

namespace trickle::plan {

namespace {

void add_with_parts(pg::Vector<Oid> &types, Oid type) {
    check_stack_depth();
    if (!OidIsValid(type) || types.contains(type))
        return;
    types.push_back(type);
    for (Oid part : {getBaseType(type), get_element_type(type), get_range_subtype(type), get_multirange_range(type)})
        add_with_parts(types, part);
    if (get_typtype(type) != TYPTYPE_COMPOSITE)
        return;
    TupleDesc fields = lookup_rowtype_tupdesc_copy(type, -1);
    for (int i = 0; i < fields->natts; i++)
        add_with_parts(types, TupleDescAttr(fields, i)->atttypid);
}

} // namespace

pg::Vector<Oid> types_in(const void *tree) {
    pg::Vector<Oid> types;
    pg::each_node(tree, [&](Node *node, int) {
        if (IsA(node, Var) || IsA(node, Const) || IsA(node, FuncExpr) || IsA(node, RowExpr) || IsA(node, CoerceViaIO) ||
            IsA(node, RelabelType))
            add_with_parts(types, exprType(node));
    });
    return types;
}

bool prints_the_same(Oid whole) {
    pg::Vector<Oid> types;
    add_with_parts(types, whole);
    return std::ranges::all_of(types.span(), [](Oid type) {
        if (get_typtype(type) != TYPTYPE_BASE || OidIsValid(get_element_type(type)))
            return true;
        Oid output;
        bool is_varlena;
        getTypeOutputInfo(type, &output, &is_varlena);
        if (type >= FirstGenbkiObjectId)
            return func_volatile(output) == PROVOLATILE_IMMUTABLE;
        return type != ACLITEMOID && !std::string_view(get_func_name(output)).starts_with("reg");
    });
}

bool reads_back_the_same(Oid whole) {
    return prints_the_same(whole) && std::ranges::none_of(types_in(pg::ColumnType{whole}.null()), [](Oid type) {
               bool has_floats = type == FLOAT4OID || type == FLOAT8OID || TypeCategory(type) == TYPCATEGORY_GEOMETRIC;
               // An enum's labels can be renamed.
               return (has_floats && extra_float_digits <= 0) ||
                      (type == TIMESTAMPTZOID && DateStyle != USE_ISO_DATES) || get_typtype(type) == TYPTYPE_ENUM ||
                      get_typtype(type) == TYPTYPE_PSEUDO || (type_is_array(type) && !Array_nulls);
           });
}

int max_bytes_of(pg::ColumnType column) {
    int length = get_typlen(column.type), size = length > 0 ? length : type_maximum_size(column.type, column.typmod);
    return size > 0 ? size : max_key_bytes + 1;
}

} // namespace trickle::plan
