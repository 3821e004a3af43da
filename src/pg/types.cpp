#include "pg/types.hpp"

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

} // namespace trickle::pg
