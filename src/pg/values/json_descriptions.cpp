// A type's description: its tree as a list of entries, each followed by its children. It is stored in batches, in place
// of the JSON of a value that is too large to be captured twice.
#include "pg/values/json_values.hpp"

extern "C" {
#include "catalog/pg_enum.h"
#include "utils/catcache.h"
}

namespace trickle::pg {

struct JsonType::Entry {
    enum Tag : char {
        BuiltIn = 'b',
        /// Its children are its labels, each with the member's OID for a type.
        Enum = 'e',
        Array = 'a',
        Composite = 'c',
        DroppedField = '-',
        /// Its children name the library and the symbol of its output function, which outlive DROP EXTENSION.
        Extension = 'x',
        Word = 'w',
    };

    /// Where a jsonb has its header, which is never zero.
    uint32 zero = 0;
    Tag tag = Word;
    char alignment = 0;
    int16 length = 0;
    int32 is_by_value = 0;
    Oid type = InvalidOid;
    int32 children = 0;
    NameData name = {};

    std::span<const Entry> words() const { return {this + 1, static_cast<Size>(children)}; }
};

bool JsonType::describe(Vector<Entry> &entries) const {
    auto add = [&](Entry entry, const char *name) { namestrcpy(&entries.push_back(entry).name, name ? name : ""); };
    auto add_own = [&](Entry::Tag tag, int children) {
        add({0, tag, alignment_, length_, is_by_value_, type_, children}, name_);
    };
    if (kind_ == Kind::Dropped || looks_the_same_for_ever(type_))
        return add_own(kind_ == Kind::Dropped ? Entry::DroppedField : Entry::BuiltIn, 0), true;
    if (kind_ == Kind::Array)
        return add_own(Entry::Array, 1), element_->describe(entries);
    if (kind_ == Kind::Composite) {
        Vector<JsonType *> all = fields();
        add_own(Entry::Composite, all.size());
        return std::ranges::all_of(all, [&](const JsonType *field) { return field->describe(entries); });
    }
    if (is_enum_) {
        CatCList *members = SearchSysCacheList1(ENUMTYPOIDNAME, type_);
        add_own(Entry::Enum, members->n_members);
        for (CatCTup *member : std::span(+members->members, members->n_members)) {
            const auto &form = form_of<FormData_pg_enum>(&member->tuple);
            add({.type = form.oid}, NameStr(form.enumlabel));
        }
        ReleaseSysCacheList(members);
        return true;
    }
    char *library, *symbol;
    fmgr_symbol(output_.fn_oid, &library, &symbol);
    if (library == nullptr || std::max(strlen(library), strlen(symbol)) >= NAMEDATALEN)
        return false;
    add_own(Entry::Extension, 2);
    add({}, library);
    add({}, symbol);
    return true;
}

std::string_view JsonType::description() const {
    static_assert(std::has_unique_object_representations_v<Entry>);
    Vector<Entry> entries;
    return describe(entries)
               ? std::string_view(reinterpret_cast<const char *>(entries.begin()), entries.span().size_bytes())
               : std::string_view();
}

bool JsonType::is_description(std::string_view bytes) {
    return bytes.size() >= sizeof(Entry) && bytes.find_first_not_of('\0') == sizeof(Entry::zero);
}

JsonType *JsonType::take_described(const Entry *&next) {
    check_stack_depth();
    const Entry *entry = next++;
    JsonType *made = entry->tag == Entry::BuiltIn ? of(entry->type) : make<JsonType>();
    made->name_ = NameStr(entry->name);
    if (entry->tag == Entry::BuiltIn)
        return made;
    made->entry_ = entry;
    made->can_fail_ = true;
    made->length_ = entry->length;
    made->is_by_value_ = entry->is_by_value != 0;
    made->alignment_ = entry->alignment;
    made->kind_ = entry->tag == Entry::DroppedField ? Kind::Dropped : Kind::Other;
    if (entry->tag == Entry::Array) {
        made->kind_ = Kind::Array;
        made->element_ = take_described(next);
    } else if (entry->tag == Entry::Composite) {
        made->kind_ = Kind::Composite;
        while (made->described_fields_.size() < entry->children)
            made->described_fields_.push_back(take_described(next));
    } else {
        next += entry->children;
    }
    return made;
}

JsonType *JsonType::described(std::string_view description) {
    const Entry *entries =
        static_cast<Entry *>(memcpy(palloc(description.size()), description.data(), description.size()));
    return take_described(entries);
}

/// An array or a row of texts is printed as one of any other type is.
const char *JsonType::text_of(Datum value) {
    Vector<Datum> texts;
    Vector<bool> nulls;
    auto add = [&](JsonType *type, NullableValue each) {
        texts.push_back(each ? CStringGetTextDatum(type->text_of(*each)) : 0);
        nulls.push_back(!each);
    };
    switch (entry_ ? entry_->tag : Entry::BuiltIn) {
    case Entry::Array: {
        ArrayType *array = DatumGetArrayTypeP(value);
        for (NullableValue element : elements_of(array))
            add(element_, element);
        return OidOutputFunctionCall(F_ARRAY_OUT, PointerGetDatum(construct_md_array(
                                                      texts.begin(), nulls.begin(), ARR_NDIM(array), ARR_DIMS(array),
                                                      ARR_LBOUND(array), TEXTOID, -1, false, TYPALIGN_INT)));
    }
    case Entry::Composite: {
        for (auto [field, member] : members_of(value))
            add(field, member);
        TupleDesc columns = CreateTemplateTupleDesc(texts.size());
        for (AttrNumber number = 1; number <= texts.size(); number++)
            TupleDescInitEntry(columns, number, "", TEXTOID, -1, 0);
        return OidOutputFunctionCall(
            F_RECORD_OUT, HeapTupleGetDatum(heap_form_tuple(BlessTupleDesc(columns), texts.begin(), nulls.begin())));
    }
    case Entry::Enum:
        for (const Entry &label : entry_->words())
            if (label.type == DatumGetObjectId(value))
                return NameStr(label.name);
        return OidOutputFunctionCall(F_ENUM_OUT, value);
    case Entry::Extension:
        if (std::span<const Entry> names = entry_->words(); output_.fn_addr == nullptr)
            output_ = {.fn_addr = reinterpret_cast<PGFunction>(
                           load_external_function(NameStr(names[0].name), NameStr(names[1].name), true, nullptr)),
                       .fn_nargs = 1,
                       .fn_strict = true,
                       .fn_mcxt = GetMemoryChunkContext(this)};
        [[fallthrough]];
    default:
        return OutputFunctionCall(&output_, value);
    }
}

} // namespace trickle::pg
