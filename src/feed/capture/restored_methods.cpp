#include "feed/capture/restored_methods.hpp"

#include "feed/capture/method.hpp"
#include "feed/capture/setup.hpp"
#include "feed/wal/drain.hpp"

namespace trickle::feed {

namespace {

struct RestoredMethod {
    const char *name;
    ConsumerId consumer;
};

const pg::Catalog<RestoredMethod> restored_methods("restored_method", [](RestoredMethod &row, pg::Columns &column) {
    column("name", row.name);
    column("consumer", row.consumer);
});

} // namespace

pg::Vector<const char *> wal_sources_of(ConsumerId consumer) {
    pg::Vector<const char *> names;
    for (const Subscription &each : subscriptions_of(consumer))
        if (find_source(each.source).value_or(Source{}).wants_wal && pg::exists(each.source))
            names.push_back(pg::qualified_name(each.source));
    for (const RestoredMethod &row : restored_methods.select({}))
        if (row.consumer == consumer)
            names.push_back(row.name);
    std::ranges::sort(names, {}, [](std::string_view name) { return name; });
    return names;
}

void restore_wal_source(ConsumerId consumer, const char *name) {
    restored_methods.put({name, consumer});
}

void forget_wal_sources(ConsumerId consumer) {
    for (const RestoredMethod &row : restored_methods.select({}))
        if (row.consumer == consumer)
            restored_methods.remove({row.name, consumer});
}

void apply_restored_method(Oid relation) {
    const char *name = pg::qualified_name(relation);
    if (!restored_methods.has({name}))
        return;
    Source source = find_source(relation).value_or(Source{relation, Method::Refresh});
    lock_out_writers(relation, source.method);
    restored_methods.remove({name});
    source = find_source(relation).value_or(source);
    // Anyone can write a definition. Only the table's owner can have given it the identity that WAL capture leaves.
    if (source.method != Method::Trigger || !pg::is_permanent(relation) || is_read_by_writers(relation) ||
        pg::class_of(relation, nullptr).value_or(FormData_pg_class{}).relreplident != REPLICA_IDENTITY_FULL)
        return;
    if (!can_decode()) {
        ereport(WARNING, errmsg("table %s was captured from the WAL, and is now captured by triggers", name),
                errhint("Set wal_level to logical, preload trickle, and call trickle.set_capture()."));
        return;
    }
    source.wants_wal = true;
    store_source(source);
    ask_for_decoder();
}

} // namespace trickle::feed
