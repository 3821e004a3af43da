#include "feed/layout.hpp"

#include "pg/ddl.hpp"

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
    pg::Vector<core::Column> columns;
    for (Form_pg_attribute column : pg::live_columns(table))
        if (source && (source->is_ordered || bms_is_member(column->attnum, source->columns)))
            columns.push_back({column->attnum, column->attlen, column->atttypid});

    auto *kept = static_cast<core::Column *>(MemoryContextAlloc(CacheMemoryContext, columns.span().size_bytes()));
    std::copy(columns.begin(), columns.end(), kept);
    if (layout.columns.data())
        pfree(layout.columns.data());
    layout.columns = {kept, columns.span().size()};
    layout.method = source ? source->method : Method::Trigger;
    layout.buffer = source && !source->segments.empty() ? source->segments[0] : InvalidOid;
    layout.segment = source && source->is_read ? source->active_segment : InvalidOid;
    layout.is_ordered = source && source->is_ordered;
    layout.version = source ? source->layout_version : 0;
    layout.serial = ++last_serial;
    layout.is_current = true;
}

} // namespace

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
