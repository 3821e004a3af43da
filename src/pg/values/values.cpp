#include "pg/values/values.hpp"

#include "pg/trees/nodes.hpp"

extern "C" {
#include "common/pg_lzcompress.h"
#include "access/toast_compression.h"
}

namespace trickle::pg {

namespace {

/// A row as the server takes it.
struct Fields {
    Datum *datums;
    bool *nulls;

    Fields(TupleDesc columns, std::span<const NullableValue> values)
        : datums(static_cast<Datum *>(palloc(values.size() * sizeof(Datum)))),
          nulls(static_cast<bool *>(palloc(values.size()))) {
        if (columns == nullptr || columns->natts != std::ssize(values))
            elog(ERROR, "function is declared with the wrong result columns");
        for (std::size_t i = 0; i < values.size(); i++) {
            datums[i] = values[i].value_or(0);
            nulls[i] = !values[i];
        }
    }
};

int64 file_size(Oid oid, Oid *toast = nullptr) {
    Relation table = OidIsValid(oid) ? try_relation_open(oid, AccessShareLock) : nullptr;
    if (table == nullptr)
        return 0;
    int64 size = int64{BLCKSZ} * RelationGetNumberOfBlocks(table);
    if (toast)
        *toast = table->rd_rel->reltoastrelid;
    relation_close(table, AccessShareLock);
    return size;
}

} // namespace

void copy_payload(Datum value, char *out) {
    constexpr int32 slice_size = 1024 * 1024;
    auto *stored = reinterpret_cast<varlena *>(DatumGetPointer(value));
    auto size = static_cast<int32>(toast_raw_datum_size(value) - VARHDRSZ);
    if (VARATT_IS_EXTERNAL_ONDISK(stored) && toast_get_compression_id(stored) == TOAST_INVALID_COMPRESSION_ID) {
        for (int32 offset = 0; offset < size; offset += slice_size) {
            varlena *slice = detoast_attr_slice(stored, offset, slice_size);
            memcpy(out + offset, VARDATA(slice), VARSIZE(slice) - VARHDRSZ);
            pfree(slice);
        }
        return;
    }
    varlena *fetched = VARATT_IS_EXTERNAL(stored) ? detoast_external_attr(stored) : stored;
    constexpr int32 header_size = VARHDRSZ_COMPRESSED;
    if (toast_get_compression_id(fetched) != TOAST_PGLZ_COMPRESSION_ID ||
        pglz_decompress(reinterpret_cast<char *>(fetched) + header_size, VARSIZE(fetched) - header_size, out, size,
                        true) < 0) {
        varlena *plain = detoast_attr(fetched);
        memcpy(out, VARDATA_ANY(plain), size);
        if (plain != fetched)
            pfree(plain);
    }
    if (fetched != stored)
        pfree(fetched);
}

Datum int2_array(const Bitmapset *numbers) {
    Vector<Datum> items;
    for (int number : members(numbers))
        items.push_back(Int16GetDatum(static_cast<int16>(number)));
    return PointerGetDatum(construct_array(items.begin(), items.size(), INT2OID, sizeof(int16), true, TYPALIGN_SHORT));
}

Bitmapset *int2_array_members(Datum array) {
    Datum *items;
    int count;
    deconstruct_array(DatumGetArrayTypeP(array), INT2OID, sizeof(int16), true, TYPALIGN_SHORT, &items, nullptr, &count);
    Bitmapset *numbers = nullptr;
    for (int i = 0; i < count; i++)
        numbers = bms_add_member(numbers, DatumGetInt16(items[i]));
    return numbers;
}

Datum oid_array(std::span<const Oid> oids) {
    Vector<Datum> items;
    for (Oid oid : oids)
        items.push_back(ObjectIdGetDatum(oid));
    return PointerGetDatum(construct_array(items.begin(), items.size(), OIDOID, sizeof(Oid), true, TYPALIGN_INT));
}

Vector<Oid> oid_array_items(Datum array) {
    Datum *items;
    int count;
    deconstruct_array(DatumGetArrayTypeP(array), OIDOID, sizeof(Oid), true, TYPALIGN_INT, &items, nullptr, &count);
    Vector<Oid> oids;
    for (Datum item : std::span(items, count))
        oids.push_back(DatumGetObjectId(item));
    return oids;
}

Datum text_array(std::span<const char *const> items) {
    Vector<Datum> texts;
    Vector<bool> nulls;
    for (const char *item : items)
        texts.push_back(nulls.push_back(item == nullptr) ? 0 : CStringGetTextDatum(item));
    int size = texts.size(), first = 1;
    return PointerGetDatum(
        construct_md_array(texts.begin(), nulls.begin(), 1, &size, &first, TEXTOID, -1, false, TYPALIGN_INT));
}

Vector<const char *> text_array_items(Datum array) {
    Datum *texts;
    bool *nulls;
    int count;
    deconstruct_array(DatumGetArrayTypeP(array), TEXTOID, -1, false, TYPALIGN_INT, &texts, &nulls, &count);
    Vector<const char *> items;
    for (int i = 0; i < count; i++)
        items.push_back(nulls[i] ? nullptr : TextDatumGetCString(texts[i]));
    return items;
}

int64 table_size(Oid table) {
    Oid toast = InvalidOid;
    int64 size = file_size(table, &toast);
    return size + file_size(toast);
}

Oid replaced_by(Oid relation) {
    HeapTuple tuple = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(relation));
    return tuple ? form_of<FormData_pg_class>(tuple).relrewrite : InvalidOid;
}

bool is_permanent(Oid relation) {
    HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(relation));
    if (!HeapTupleIsValid(tuple))
        return false;
    char persistence = form_of<FormData_pg_class>(tuple).relpersistence;
    ReleaseSysCache(tuple);
    return persistence == RELPERSISTENCE_PERMANENT;
}

const char *qualified_name(Oid relation) {
    const char *name = get_rel_name(relation);
    if (name == nullptr)
        return psprintf("%u", relation);
    return quote_qualified_identifier(get_namespace_name(get_rel_namespace(relation)), name);
}

Datum result_row(FunctionCallInfo fcinfo, std::span<const NullableValue> values) {
    TupleDesc columns;
    get_call_result_type(fcinfo, nullptr, &columns);
    Fields fields(columns, values);
    return HeapTupleGetDatum(heap_form_tuple(BlessTupleDesc(columns), fields.datums, fields.nulls));
}

void return_row(FunctionCallInfo fcinfo, std::span<const NullableValue> values) {
    auto *result = castNode(ReturnSetInfo, fcinfo->resultinfo);
    Fields fields(result->setDesc, values);
    tuplestore_putvalues(result->setResult, result->setDesc, fields.datums, fields.nulls);
}

} // namespace trickle::pg
