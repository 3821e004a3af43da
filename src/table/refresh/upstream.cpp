#include "table/refresh/upstream.hpp"

#include "pg/session/locks.hpp"
#include "table/refresh/shared.hpp"
#include "table/rollups/partitioning.hpp"

namespace trickle::table {

namespace {

void add_subscribed_upstream(Oid table, pg::Vector<Oid> &tables) {
    check_stack_depth();
    if (tables.contains(table))
        return;
    tables.push_back(table);
    if (const Compiled *compiled = find_compiled(table); compiled && compiled->has_tidied) {
        for (Oid upstream : compiled->upstream)
            add_subscribed_upstream(upstream, tables);
        for (const Compiled *shared : compiled->shared)
            tables.intern(shared->definition.table);
        return;
    }
    for (const feed::Subscription &subscription : feed::subscriptions_of(table))
        if (std::optional<feed::Source> source = feed::find_source(subscription.source);
            source && source->method == feed::Method::Refresh)
            add_subscribed_upstream(subscription.source, tables);
        else if (Oid parent = stream_table_of(subscription.source); OidIsValid(parent))
            add_subscribed_upstream(parent, tables);
}

/// Calls `visit(compiled)` for the table and those that it is built on, each once, upstream ones first.
template <class Enter, class Visit>
void walk_upstream(Oid table, pg::Vector<Oid> &path, pg::Vector<Oid> &done, Enter &enter, Visit &visit) {
    check_stack_depth();
    if (path.contains(table))
        ereport(ERROR, errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
                errmsg("stream table \"%s\" would depend on itself", get_rel_name(table)),
                errhint("Stream tables cannot form a cycle. Use WITH RECURSIVE inside one query."));
    if (done.contains(table))
        return;
    Compiled &compiled = enter(table);
    path.push_back(table);
    for (Oid upstream : compiled.upstream)
        walk_upstream(upstream, path, done, enter, visit);
    path.truncate(path.size() - 1);
    done.push_back(table);
    visit(compiled);
}

pg::Vector<Compiled *> walk_all(std::span<const Oid> roots, Compiled &(*enter)(Oid)) {
    pg::Vector<Compiled *> members;
    pg::Vector<Oid> path, done;
    auto add = [&](Compiled &compiled) { members.push_back(&compiled); };
    for (Oid root : roots)
        walk_upstream(root, path, done, enter, add);
    return members;
}

void lock_closure(std::span<const Oid> roots) {
    auto is_held = [](Oid table) {
        return pg::is_locked(pg::Lock::Refresh, table, ExclusiveLock) || !is_shared_arrangement(table) ||
               pg::try_lock(pg::Lock::Refresh, table, ExclusiveLock);
    };
    for (;;) {
        pg::Vector<Oid> tables = subscribed_closure(roots);
        for (Oid table : tables)
            pg::lock(pg::Lock::Refresh, table, ExclusiveLock);
        // One of them may have joined an arrangement meanwhile, whose lock has to come first.
        AcceptInvalidationMessages();
        if (std::ranges::all_of(subscribed_closure(roots), is_held))
            return;
        for (Oid table : tables)
            pg::unlock(pg::Lock::Refresh, table, ExclusiveLock);
    }
}

} // namespace

Compiled &lock_and_compile(Oid table) {
    pg::lock(pg::Lock::Refresh, table, ExclusiveLock);
    Compiled &compiled = compile_lazily(table);
    for (const Compiled *shared : compiled.shared)
        pg::lock(pg::Lock::Refresh, shared->definition.table, ExclusiveLock);
    for (Oid arrangement : compiled.joinable)
        pg::try_lock(pg::Lock::Refresh, arrangement, ExclusiveLock);
    return compiled;
}

pg::Vector<Oid> subscribed_closure(std::span<const Oid> roots) {
    pg::Vector<Oid> tables;
    for (Oid root : roots)
        add_subscribed_upstream(root, tables);
    // Whoever waits for a shared arrangement must not hold one of its subscribers, which its holder may want next.
    std::ranges::sort(tables, {}, [](Oid table) { return std::pair(!is_shared_arrangement(table), table); });
    return tables;
}

void lock_with_upstream(Oid table) {
    lock_closure({&table, 1});
}

pg::Vector<Compiled *> closure_of(std::span<const Oid> roots) {
    return walk_all(roots, compile);
}

pg::Vector<Compiled *> locked_closure_of(std::span<const Oid> roots) {
    lock_closure(roots);
    return walk_all(roots, lock_and_compile);
}

void refuse_cycle(Oid table) {
    closure_of({&table, 1});
}

} // namespace trickle::table
