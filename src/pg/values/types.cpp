#include "pg/values/types.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/session/roles.hpp"

namespace trickle::pg {

bool contains_type(Oid type, Oid part) {
    check_stack_depth();
    // The server's own types hold none of a user's.
    if (type == part || type < FirstNormalObjectId)
        return type == part;
    Oid base = getBaseType(type);
    for (Oid inner : {base == type ? InvalidOid : base, get_element_type(type), get_range_subtype(type),
                      get_multirange_range(type)})
        if (contains_type(inner, part))
            return true;
    TupleDesc fields = get_typtype(type) == TYPTYPE_COMPOSITE ? lookup_rowtype_tupdesc_copy(type, -1) : nullptr;
    for (int i = 0; fields && i < fields->natts; i++)
        if (contains_type(TupleDescAttr(fields, i)->atttypid, part))
            return true;
    return false;
}

Datum parse_value(const char *text, Oid type) {
    Oid input, parameter;
    getTypeInputInfo(type = getBaseType(type), &input, &parameter);
    Datum value = 0;
    run_as(type < FirstNormalObjectId ? GetUserId()
                                      : form_of<FormData_pg_type>(SearchSysCacheCopy1(TYPEOID, type)).typowner,
           [&] { value = OidInputFunctionCall(input, pstrdup(text), parameter, -1); });
    return value;
}

} // namespace trickle::pg
