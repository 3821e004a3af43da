#include "feed/capture/layout.hpp"

#include "pg/ddl/ddl.hpp"

namespace trickle::feed {

namespace {

HTAB *layouts = nullptr;
uint64 last_serial = 0;
bool is_flushing = false;

void invalidate(Datum, Oid relation) {
    if (is_flushing)
        return;
    if (OidIsValid(relation)) {
        if (auto *layout = static_cast<Layout *>(hash_search(layouts, &relation, HASH_FIND, nullptr)))
            layout->is_current = false;
        return;
    }
    HASH_SEQ_STATUS scan;
    hash_seq_init(&scan, layouts);
    while (auto *layout = static_cast<Layout *>(hash_seq_search(&scan)))
        layout->is_current = false;
}

/// The caller's lock on the table keeps its layout from growing meanwhile.
void load(Layout &layout, Relation table) {
    std::optional<Source> source = find_source(layout.source);
    MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "trickle layout", ALLOCSET_SMALL_SIZES);
    Layout fresh = {};
    pg::Vector<core::Column> columns;
    if (source && source->is_ordered)
        pg::in_context(context,
                       [&] { describe_for_streams(fresh, table, bms_difference(source->omitted, source->columns)); });
    else
        for (Form_pg_attribute column : pg::live_columns(table))
            if (source && bms_is_member(column->attnum, source->columns))
                pg::in_context(context, [&] { columns.push_back({column->attnum, column->attlen, column->atttypid}); });

    MemoryContextSetParent(context, CacheMemoryContext);
    if (MemoryContext old = std::exchange(layout.context, context))
        MemoryContextDelete(old);
    layout.columns = columns.empty() ? fresh.columns : columns.span();
    layout.json_types = fresh.json_types;
    layout.method = source ? source->method : Method::Trigger;
    layout.buffer = source && !source->segments.empty() ? source->segments[0] : InvalidOid;
    layout.segment = source && source->is_read ? source->active_segment : InvalidOid;
    layout.is_ordered = source && source->is_ordered;
    layout.version = source ? source->layout_version : 0;
    layout.serial = ++last_serial;
    layout.is_current = true;
}

/// The type that a domain is over. Text also stands for a type that is stored and printed as text is, such as citext.
Oid plain_type_of(Oid type) {
    Oid base = getBaseType(type), output;
    bool is_varlena;
    getTypeOutputInfo(base, &output, &is_varlena);
    if (base < FirstNormalObjectId || get_typtype(base) != TYPTYPE_BASE)
        return base;
    FmgrInfo printer;
    fmgr_info(output, &printer);
    return printer.fn_addr == textout ? TEXTOID : base;
}

} // namespace

void describe_for_streams(Layout &layout, Relation table, const Bitmapset *omitted) {
    pg::Vector<core::Column> columns, looks;
    for (int i = 0; i < RelationGetNumberOfAttributes(table); i++) {
        Form_pg_attribute column = TupleDescAttr(RelationGetDescr(table), i);
        if (column->attisdropped)
            continue;
        bool is_omitted = bms_is_member(column->attnum, omitted);
        columns.push_back({column->attnum, is_omitted ? int16{0} : column->attlen, column->atttypid});
        auto opposite = static_cast<int16>(-column->attnum);
        if (Oid base = plain_type_of(column->atttypid); !is_omitted && !pg::looks_the_same_for_ever(base))
            looks.push_back({opposite, -1, JSONBOID});
        else if (!is_omitted && base != column->atttypid)
            looks.push_back({opposite, 0, base});
    }
    int count = looks.size();
    layout.json_types = count == 0 ? nullptr : pg::make_array<pg::JsonType *>(columns.size() + count);
    for (int i = 0; i < count; i++) {
        const core::Column &look = looks[i];
        if (look.length != 0)
            layout.json_types[columns.size()] =
                pg::JsonType::of(TupleDescAttr(RelationGetDescr(table), -look.number - 1)->atttypid);
        columns.push_back(look);
    }
    layout.columns = columns.span();
}

const Layout &layout_of(Relation source) {
    static Layout *latest = nullptr;
    Oid relation = RelationGetRelid(source);
    if (latest && latest->source == relation && latest->is_current)
        return *latest;

    if (layouts == nullptr) {
        HASHCTL shape = {};
        shape.keysize = sizeof(Oid);
        shape.entrysize = sizeof(Layout);
        layouts = hash_create("trickle layouts", 16, &shape, HASH_ELEM | HASH_BLOBS);
        CacheRegisterRelcacheCallback(invalidate, 0);
    }
    bool known;
    latest = static_cast<Layout *>(hash_search(layouts, &relation, HASH_ENTER, &known));
    if (!known)
        *latest = {.source = relation};
    if (!latest->is_current)
        load(*latest, source);
    return *latest;
}

void flush_server_caches() {
    is_flushing = true;
    InvalidateSystemCaches();
    is_flushing = false;
}

} // namespace trickle::feed
