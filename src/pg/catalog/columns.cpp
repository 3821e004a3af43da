#include "pg/catalog/columns.hpp"

#include "pg/ddl/ddl.hpp"

namespace trickle::pg {

Columns::Columns(Relation table, HeapTuple tuple)
    : table_(table), values_(make_array<Datum>(RelationGetNumberOfAttributes(table))),
      nulls_(make_array<bool>(RelationGetNumberOfAttributes(table))) {
    TupleDesc columns = RelationGetDescr(table);
    std::fill_n(nulls_, columns->natts, true);
    if (tuple == nullptr)
        return;
    place_ = tuple->t_self;
    heap_deform_tuple(HeapTupleHasExternal(tuple) ? toast_flatten_tuple(tuple, columns) : heap_copytuple(tuple),
                      columns, values_, nulls_);
}

int Columns::bind(const char *name, Oid type) {
    // They are nearly always listed in the table's order, so the search starts after the last one.
    int count = RelationGetNumberOfAttributes(table_);
    for (int tries = 0; tries < count; tries++) {
        int index = std::exchange(next_, (next_ + 1) % count);
        if (Form_pg_attribute column = TupleDescAttr(RelationGetDescr(table_), index);
            column->atttypid == type && strcmp(NameStr(column->attname), name) == 0)
            return bound_count_++, index;
    }
    refuse(psprintf("It has no column \"%s\" of type %s.", name, format_type_be(type)));
}

void Columns::require_all() const {
    if (bound_count_ != RelationGetNumberOfAttributes(table_) && bound_count_ != live_columns(table_).size())
        refuse("It has a column that the library does not know.");
}

void Columns::refuse(const char *detail) const {
    ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
            errmsg("table \"%s\" is not as the trickle library declares it", RelationGetRelationName(table_)),
            errdetail("%s", detail), errhint("Undo any change to the extension's tables."));
    pg_unreachable();
}

} // namespace trickle::pg
