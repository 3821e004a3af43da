#include "pg/values/json_values.hpp"

#include "pg/values/types.hpp"

extern "C" {
#include "utils/datetime.h"
#include "utils/json.h"
#include "utils/numeric.h"
}

namespace trickle::pg {

namespace {

JsonbValue json_number(Numeric number) {
    return {jbvNumeric, {.numeric = number}};
}

/// Takes the elements from the front of `rest`.
JsonbValue nest(std::span<const int> dimensions, std::span<JsonbValue> &rest) {
    if (dimensions.size() == 1)
        return json_array(std::exchange(rest, rest.subspan(dimensions[0])).first(dimensions[0]));
    std::span rows(make_array<JsonbValue>(dimensions[0]), dimensions[0]);
    for (JsonbValue &row : rows)
        row = nest(dimensions.subspan(1), rest);
    return json_array(rows);
}

/// The reverse of nest().
void flatten(const JsonbValue &json, int dimensions, Vector<const JsonbValue *> &elements) {
    if (dimensions == 0 || json.type != jbvArray)
        elements.push_back(&json);
    else
        for (const JsonbValue &inner : std::span(json.val.array.elems, json.val.array.nElems))
            flatten(inner, dimensions - 1, elements);
}

} // namespace

void pin_output_settings() {
    constexpr std::pair<const char *, const char *> settings[] = {{"search_path", "pg_catalog, pg_temp"},
                                                                  {"TimeZone", "UTC"},
                                                                  {"DateStyle", "ISO, MDY"},
                                                                  {"IntervalStyle", "postgres"},
                                                                  {"extra_float_digits", "1"},
                                                                  {"bytea_output", "hex"},
                                                                  {"lc_monetary", "C"},
                                                                  {"quote_all_identifiers", "off"}};
    for (auto [name, value] : settings)
        set_locally(name, value);
}

bool looks_the_same_for_ever(Oid type) {
    Oid element = get_element_type(type), output;
    bool is_varlena;
    getTypeOutputInfo(OidIsValid(element) ? element : type, &output, &is_varlena);
    return type < FirstGenbkiObjectId && output != F_RECORD_OUT && output != F_ACLITEMOUT &&
           !std::string_view(get_func_name(output)).starts_with("reg");
}

JsonType::Kind JsonType::kind_of(Oid type) {
    switch (type) {
    case BOOLOID:
        return Kind::Boolean;
    case INT2OID:
    case INT4OID:
    case INT8OID:
        return Kind::Integer;
    case FLOAT4OID:
    case FLOAT8OID:
    case NUMERICOID:
        return Kind::Number;
    case TEXTOID:
    case VARCHAROID:
    case BPCHAROID:
        return Kind::String;
    case DATEOID:
    case TIMESTAMPOID:
    case TIMESTAMPTZOID:
        return Kind::Time;
    case JSONOID:
        return Kind::Json;
    case JSONBOID:
        return Kind::Jsonb;
    default:
        return type_is_array(type) ? Kind::Array : type_is_rowtype(type) ? Kind::Composite : Kind::Other;
    }
}

JsonType *JsonType::of(Oid declared) {
    check_stack_depth();
    if (!SearchSysCacheExists1(TYPEOID, ObjectIdGetDatum(declared)))
        return nullptr;
    auto *made = make<JsonType>();
    Oid type = made->type_ = getBaseType(declared), output;
    made->kind_ = kind_of(type);
    get_typlenbyvalalign(type, &made->length_, &made->is_by_value_, &made->alignment_);
    bool is_varlena;
    getTypeOutputInfo(type, &output, &is_varlena);
    fmgr_info(output, &made->output_);

    Oid inner = made->kind_ == Kind::Array ? get_element_type(type)
                : type_is_multirange(type) ? get_multirange_range(type)
                                           : get_range_subtype(type);
    made->element_ = OidIsValid(inner) ? of(inner) : nullptr;
    made->is_enum_ = made->kind_ == Kind::Array ? made->element_->is_enum_ : type_is_enum(type);
    made->has_composite_ = made->element_ ? made->element_->has_composite_ : made->kind_ == Kind::Composite;
    made->can_fail_ = made->element_
                          ? made->element_->can_fail_
                          : made->kind_ == Kind::Json || made->has_composite_ || output >= FirstNormalObjectId;
    return made;
}

bool JsonType::may_hold_json() const {
    return contains_type(type_, JSONOID) || contains_type(type_, JSONBOID);
}

JsonbValue JsonType::convert_image(std::string_view image) {
    return kind_ == Kind::String ? json_string(image) : convert(from_image(image));
}

JsonbValue JsonType::convert(Datum value) {
    constexpr int utc = 0;
    switch (kind_) {
    case Kind::Boolean:
        return {jbvBool, {.boolean = DatumGetBool(value)}};
    case Kind::Integer:
        return json_number(int64_to_numeric(integer(value)));
    case Kind::Number:
        return convert_number(value);
    case Kind::String:
        return json_string(payload(value));
    case Kind::Time:
        return json_string(JsonEncodeDateTime(nullptr, value, type_, &utc));
    case Kind::Json:
        return json_tree(DirectFunctionCall1(jsonb_in, CStringGetDatum(TextDatumGetCString(value))));
    case Kind::Jsonb:
        return json_tree(value);
    case Kind::Array:
        return convert_array(value);
    case Kind::Composite:
        return convert_composite(value);
    case Kind::Dropped:
    case Kind::Other:
        break;
    }
    return printed(value);
}

void JsonType::append_json(StringInfo out, Datum value) {
    if (kind_ == Kind::Integer)
        return append_text(out, value);
    JsonbValue json = convert(value);
    if (json.type == jbvString)
        append_json_string(out, content_of(json));
    else if (json.type == jbvNumeric)
        appendStringInfoString(out,
                               DatumGetCString(DirectFunctionCall1(numeric_out, NumericGetDatum(json.val.numeric))));
    else if (json.type == jbvBool)
        appendStringInfoString(out, json.val.boolean ? "true" : "false");
    else
        JsonbToCString(out, &DatumGetJsonbP(jsonb_datum(json))->root, 0);
}

void JsonType::append_text(StringInfo out, Datum value) {
    char digits[MAXINT8LEN + 1];
    append(out, kind_ == Kind::Integer  ? std::string_view(digits, pg_lltoa(integer(value), digits))
                : kind_ == Kind::String ? payload(value)
                                        : OutputFunctionCall(&output_, value));
}

int64 JsonType::integer(Datum value) const {
    return length_ == 2 ? DatumGetInt16(value) : length_ == 4 ? DatumGetInt32(value) : DatumGetInt64(value);
}

JsonbValue JsonType::printed(Datum value) {
    return json_string(text_of(value));
}

/// A JSON number cannot be NaN, infinite or a negative zero.
JsonbValue JsonType::convert_number(Datum value) {
    if (type_ == NUMERICOID) {
        Numeric number = DatumGetNumeric(value);
        return numeric_is_nan(number) || numeric_is_inf(number) ? printed(value) : json_number(number);
    }
    double number = type_ == FLOAT4OID ? DatumGetFloat4(value) : DatumGetFloat8(value);
    if (!std::isfinite(number) || (number == 0 && std::signbit(number)))
        return printed(value);
    return json_number(DatumGetNumeric(DirectFunctionCall3(
        numeric_in, CStringGetDatum(OutputFunctionCall(&output_, value)), InvalidOid, Int32GetDatum(-1))));
}

std::span<NullableValue> JsonType::elements_of(ArrayType *array) const {
    Datum *items;
    bool *nulls;
    int count;
    deconstruct_array(array, ARR_ELEMTYPE(array), element_->length_, element_->is_by_value_, element_->alignment_,
                      &items, &nulls, &count);
    std::span elements(make_array<NullableValue>(count), count);
    for (int i = 0; i < count; i++)
        elements[i] = nulls[i] ? NullableValue() : items[i];
    return elements;
}

JsonbValue JsonType::convert_array(Datum value) {
    ArrayType *array = DatumGetArrayTypeP(value);
    if (ARR_NDIM(array) == 0)
        return json_array({});
    if (std::ranges::count(std::span(ARR_LBOUND(array), ARR_NDIM(array)), 1) != ARR_NDIM(array))
        return printed(value);
    std::span<NullableValue> items = elements_of(array);
    std::span elements(make_array<JsonbValue>(items.size()), items.size());
    std::ranges::transform(items, elements.begin(),
                           [&](NullableValue item) { return item ? element_->convert(*item) : JsonbValue{jbvNull}; });
    return nest(std::span(ARR_DIMS(array), ARR_NDIM(array)), elements);
}

/// They are read anew for each value, since nothing tells a writer that the type has been altered.
Vector<JsonType *> JsonType::fields() const {
    if (entry_)
        return described_fields_;
    Vector<JsonType *> all;
    TupleDesc descriptor = lookup_rowtype_tupdesc_copy(type_, -1);
    for (int i = 0; i < descriptor->natts; i++) {
        Form_pg_attribute form = TupleDescAttr(descriptor, i);
        JsonType *field = all.push_back(form->attisdropped ? make<JsonType>() : of(form->atttypid));
        field->kind_ = form->attisdropped ? Kind::Dropped : field->kind_;
        field->name_ = NameStr(form->attname);
        field->length_ = form->attlen;
        field->alignment_ = form->attalign;
    }
    return all;
}

/// It steps through the row itself, because a described type has no descriptor.
Vector<JsonType::Member> JsonType::members_of(Datum value) const {
    HeapTupleHeader row = DatumGetHeapTupleHeader(value);
    const char *data = reinterpret_cast<const char *>(row) + row->t_hoff;
    Vector<Member> members;
    uintptr_t offset = 0;
    for (int i = 0; JsonType * field : fields()) {
        NullableValue member;
        if (i < HeapTupleHeaderGetNatts(row) && !((row->t_infomask & HEAP_HASNULL) && att_isnull(i, row->t_bits))) {
            offset = att_align_pointer(offset, field->alignment_, field->length_, data + offset);
            member = fetch_att(data + offset, field->is_by_value_, field->length_);
            offset = att_addlength_pointer(offset, field->length_, data + offset);
        }
        if (field->kind_ != Kind::Dropped)
            members.push_back({field, member});
        i++;
    }
    return members;
}

JsonbValue JsonType::convert_composite(Datum value) {
    Vector<JsonbPair> members;
    for (auto [field, member] : members_of(value))
        members.push_back({json_string(field->name_), member ? field->convert(*member) : JsonbValue{jbvNull}});
    return sorted_json_object(members);
}

void JsonType::find_labels(Datum value, const JsonbValue &json, Vector<Label> &labels) {
    if (kind_ == Kind::Other && is_enum_ && json.type == jbvString) {
        labels.push_back({DatumGetObjectId(value), content_of(json)});
    } else if (kind_ == Kind::Array && json.type == jbvArray) {
        ArrayType *array = DatumGetArrayTypeP(value);
        Vector<const JsonbValue *> shown;
        flatten(json, ARR_NDIM(array), shown);
        for (int i = 0; NullableValue item : elements_of(array))
            if (int place = i++; item && place < shown.size())
                element_->find_labels(*item, *shown[place], labels);
    } else if (kind_ == Kind::Composite && json.type == jbvObject) {
        for (auto [field, member] : members_of(value))
            for (const JsonbPair &pair : std::span(json.val.object.pairs, json.val.object.nPairs))
                if (member && content_of(pair.key) == field->name_)
                    field->find_labels(*member, pair.value, labels);
    }
}

} // namespace trickle::pg
