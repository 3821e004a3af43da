#include "engine/rows.hpp"

#include "core/hash.hpp"
#include "pg/values/values.hpp"

namespace trickle::engine {

namespace {

Datum in_line(Datum value) {
    auto *bytes = reinterpret_cast<varlena *>(DatumGetPointer(value));
    return VARATT_IS_EXTERNAL(bytes) || VARATT_IS_COMPRESSED(bytes) ? PointerGetDatum(detoast_attr(bytes)) : value;
}

/// A composite value keeps its fields as it found them, compressed or not.
Datum normalize_composite(Datum value) {
    check_stack_depth();
    HeapTupleData tuple = {};
    tuple.t_data = DatumGetHeapTupleHeader(value);
    tuple.t_len = HeapTupleHeaderGetDatumLength(tuple.t_data);
    TupleDesc fields =
        lookup_rowtype_tupdesc(HeapTupleHeaderGetTypeId(tuple.t_data), HeapTupleHeaderGetTypMod(tuple.t_data));
    RowBuffer row(fields->natts);
    heap_deform_tuple(&tuple, fields, row.values, row.nulls);
    for (int i = 0; i < fields->natts; i++) {
        Form_pg_attribute field = TupleDescAttr(fields, i);
        row.nulls[i] |= field->attisdropped;
        if (!row.nulls[i] && field->attlen == -1)
            row.values[i] =
                type_is_rowtype(field->atttypid) ? normalize_composite(row.values[i]) : in_line(row.values[i]);
    }
    Datum normal = HeapTupleGetDatum(heap_form_tuple(fields, row.values, row.nulls));
    ReleaseTupleDesc(fields);
    return normal;
}

} // namespace

RowShape::RowShape(std::span<const pg::ColumnType> types) {
    for (pg::ColumnType type : types) {
        Column &column = columns_.push_back({type, 0, false, type_is_rowtype(type.type)});
        get_typlenbyval(type.type, &column.length, &column.by_value);
    }
}

TupleDesc RowShape::descriptor(int bigints_before, int bigints_after) const {
    TupleDesc descriptor = CreateTemplateTupleDesc(bigints_before + size() + bigints_after);
    for (AttrNumber number = 1; number <= descriptor->natts; number++) {
        int column = number - 1 - bigints_before;
        pg::ColumnType type = column >= 0 && column < size() ? columns_[column].type : pg::ColumnType{INT8OID};
        TupleDescInitEntry(descriptor, number, nullptr, type.type, type.typmod, 0);
        TupleDescInitEntryCollation(descriptor, number, type.collation);
    }
    return descriptor;
}

void RowShape::normalize(Row row, Datum *values, bool *nulls) const {
    for (int i = 0; i < size(); i++) {
        nulls[i] = row.nulls[i];
        values[i] = row.nulls[i] || columns_[i].length != -1 ? row.values[i]
                    : columns_[i].is_composite               ? normalize_composite(row.values[i])
                                                             : in_line(row.values[i]);
    }
}

std::string_view RowShape::image(int column, Row row, Datum &scratch) const {
    return pg::image(row.values[column], columns_[column].length, columns_[column].by_value, scratch);
}

Node *RowShape::constant(int column, Row row) const {
    auto *value = castNode(Const, type(column).null());
    value->constisnull = row.nulls[column];
    value->constvalue = row.nulls[column] ? 0 : datumCopy(row.values[column], value->constbyval, value->constlen);
    return pg::node(value);
}

bool RowShape::same_value(int column, Row a, Row b) const {
    if (a.nulls[column] || b.nulls[column])
        return a.nulls[column] == b.nulls[column];
    Datum a_scratch, b_scratch;
    return image(column, a, a_scratch) == image(column, b, b_scratch);
}

bool RowShape::same(Row a, Row b) const {
    for (int column = 0; column < size(); column++)
        if (!same_value(column, a, b))
            return false;
    return true;
}

int64 RowShape::hash(Row row, std::span<const int> columns) const {
    core::Digest digest;
    for (int column : columns) {
        Datum scratch;
        digest.add(row.nulls[column] ? std::string_view() : image(column, row, scratch));
    }
    return static_cast<int64>(digest.value());
}

} // namespace trickle::engine
