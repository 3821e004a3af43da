// Only the router writes its two tables, and in one transaction. So a place never moves back, whatever cleanup has seen
// of it: a reader takes the router's row first, and any later state of a route is no further behind than that.
#include "feed/consumers/route.hpp"

#include "feed/buffers/reader.hpp"
#include "feed/consumers/cleanup.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"

namespace trickle::feed {

namespace {

struct Router {
    Oid source;
    core::Frontier routed_through;
    int64 version;
    pg::Vector<ConsumerId> concerned;
};

struct Routed {
    Oid source;
    ConsumerId consumer;
    Route route;
    std::optional<core::Frontier> unread_after = {};
    std::optional<core::Frontier> unread_through = {};
};

const pg::Catalog<Router> routers("router", [](Router &row, pg::Columns &column) {
    column("source", row.source);
    column("routed_through", row.routed_through);
    column("version", row.version);
    column("concerned", row.concerned);
});

const pg::Catalog<Routed> routes("route", [](Routed &row, pg::Columns &column) {
    column("source", row.source);
    column("consumer", row.consumer);
    column.packed("route", row.route);
    column("unread_after", row.unread_after);
    column("unread_through", row.unread_through);
});

/// The routes of one source, as a backend keeps them between rounds.
struct Directory {
    Oid source;
    int64 version;
    MemoryContext context;
    /// In order of consumer.
    pg::Vector<Routed> members = {};
    /// Those of all the routes, in order; and for each member, where its own are among them.
    Route values = {};
    pg::Vector<pg::Vector<int>> places = {};

    int place_of(RouteValue value) const {
        return static_cast<int>(std::ranges::lower_bound(values, value) - values.begin());
    }
};

Directory load_directory(const Router &router) {
    Directory directory = {router.source, router.version, CurrentMemoryContext, routes.select({router.source})};
    for (const Routed &member : directory.members)
        directory.values.append(member.route);
    directory.values.sort_distinct();
    for (const Routed &member : directory.members) {
        pg::Vector<int> &places = directory.places.push_back({});
        for (RouteValue value : member.route)
            places.push_back(directory.place_of(value));
    }
    return directory;
}

const Directory &directory_of(const Router &router) {
    static std::array<Directory, 16> cache = {};
    Directory &known = cache[router.source % cache.size()];
    if (known.source != router.source || known.version != router.version) {
        if (MemoryContext old = std::exchange(known, {}).context)
            MemoryContextDelete(old);
        known = pg::in_context(pg::make_context("trickle routes"), [&] { return load_directory(router); });
        MemoryContextSetParent(known.context, CacheMemoryContext);
    }
    return known;
}

/// Whether the consumer has read the changes that were waiting for it. `is_drained` says that the buffer has them all.
bool has_caught_up(const Routed &routed, bool is_drained) {
    if (!routed.unread_through)
        return true;
    std::optional<core::Frontier> cursor = find_cursor(routed.consumer);
    if (cursor && cursor->sees_all_of(*routed.unread_through))
        return true;
    if (!cursor || !is_drained || routed.unread_after.value_or(core::Frontier{}).includes(*cursor))
        return false;
    // It may have read them before the router did. A refresh that then finds nothing leaves the cursor where it is.
    std::optional<Backlog> left = measure_backlog(routed.source, *cursor, *routed.unread_through, 1);
    return left && left->batches == 0 && !left->is_interrupted && reaches(routed.source, *cursor);
}

/// Makes the routes those of the subscriptions. Returns whether any has changed.
bool adopt(Router &router) {
    pg::Vector<Subscription> subscriptions = subscriptions_to(router.source);
    subscriptions.keep_if([](const Subscription &each) { return !each.route.empty(); });
    std::ranges::sort(subscriptions, {}, &Subscription::consumer);
    pg::Vector<Routed> known = routes.select({router.source});
    auto has = [](const auto &all, const auto &wanted) {
        auto *found =
            std::ranges::lower_bound(all, wanted.consumer, {}, [](const auto &each) { return each.consumer; });
        return found != all.end() && found->consumer == wanted.consumer &&
               std::ranges::equal(found->route, wanted.route);
    };
    bool has_changed = false;
    for (const Routed &old : known)
        if (!has(subscriptions, old)) {
            routes.remove({router.source, old.consumer});
            router.concerned.keep_if([&](ConsumerId consumer) { return consumer != old.consumer; });
            has_changed = true;
        }
    for (const Subscription &subscription : subscriptions)
        if (!has(known, subscription)) {
            // What was routed before it came is not known to be of no concern.
            Routed fresh = {router.source, subscription.consumer, subscription.route, core::Frontier{},
                            router.routed_through};
            if (has_caught_up(fresh, false))
                fresh = {router.source, subscription.consumer, subscription.route};
            else
                router.concerned.push_back(subscription.consumer);
            routes.insert(fresh);
            has_changed = true;
        }
    // A transaction id, since a round that fails may leave its directory in the cache.
    if (has_changed)
        router.version = static_cast<int64>(U64FromFullTransactionId(GetTopFullTransactionId()));
    return has_changed;
}

/// For each of the directory's values, whether a changed row has it. Null if there is no telling.
const bool *values_in(const Reader &reader, const Directory &directory) {
    struct Search {
        const Directory &directory;
        pg::Vector<Form_pg_attribute> columns = {};
        bool *is_found = pg::make_array<bool>(directory.values.size() + 1);
    } search{directory};
    for (Form_pg_attribute column : pg::live_columns(directory.source))
        if (int place = directory.place_of({column->attnum, 0});
            place < directory.values.size() && directory.values[place].column == column->attnum)
            search.columns.push_back(column);
    auto note_row = [](void *argument, const Datum *values, const bool *nulls, int) {
        auto &[all, columns, is_found] = *static_cast<Search *>(argument);
        for (int i = 0; i < columns.size(); i++) {
            if (nulls[i])
                continue;
            RouteValue value = RouteValue::of(columns[i]->attnum, values[i], columns[i]->attlen, columns[i]->attbyval);
            int place = all.place_of(value);
            is_found[place] |= place < all.values.size() && all.values[place] == value;
        }
    };
    return reader.read(search.columns.span(), note_row, &search) ? nullptr : search.is_found;
}

/// The values may be of different rows, which errs on the safe side.
bool is_concerned(const Route &route, const pg::Vector<int> &places, const bool *is_found) {
    bool has_value = false;
    for (int i = 0; i < route.size(); i++) {
        has_value |= is_found[places[i]];
        if ((i + 1 == route.size() || route[i + 1].column != route[i].column) && !std::exchange(has_value, false))
            return false;
    }
    return true;
}

/// Records who is concerned by the changes up to `now`, and who has caught up with earlier ones.
void record(Router &router, const pg::Vector<ConsumerId> &concerned, const core::Frontier &now, bool is_drained) {
    pg::Vector<ConsumerId> all = router.concerned.copy();
    all.append(concerned);
    all.sort_distinct();
    router.concerned = {};
    for (ConsumerId consumer : all) {
        Routed routed = routes.find({router.source, consumer}).value_or(Routed{router.source, consumer});
        bool had_none = has_caught_up(routed, is_drained);
        if (std::ranges::binary_search(concerned, consumer))
            routes.put(
                {routed.source, consumer, routed.route, had_none ? router.routed_through : routed.unread_after, now});
        else if (had_none)
            routes.put({routed.source, consumer, routed.route});
        if (!had_none || std::ranges::binary_search(concerned, consumer))
            router.concerned.push_back(consumer);
    }
    router.routed_through = now;
}

} // namespace

bool has_router(Oid source) {
    return routers.has({source});
}

core::Frontier skip_unconcerned(const Subscription &subscription, const core::Frontier &cursor) {
    std::optional<Router> router = subscription.route.empty() ? std::nullopt : routers.find({subscription.source});
    std::optional<Routed> routed = router ? routes.find({subscription.source, subscription.consumer}) : std::nullopt;
    if (!routed || !std::ranges::equal(routed->route, subscription.route))
        return cursor;
    core::Frontier place = routed->unread_after.value_or(router->routed_through);
    if (!place.sees_all_of(cursor))
        return cursor;
    if (!place.sees(cursor.own_xid))
        std::tie(place.own_xid, place.own_flush) = std::tie(cursor.own_xid, cursor.own_flush);
    return place;
}

Routing route_changes(Oid source, bool adopts) {
    pg::lock(pg::Lock::Route, source, ExclusiveLock);
    LockRelationOid(source, AccessShareLock);
    std::optional<core::Frontier> cleaned = find_cleaned_through(source);
    if (!cleaned || !pg::exists(source))
        return {};
    Router router = routers.find({source}).value_or(Router{source, *cleaned});
    bool has_news = adopts && adopt(router);

    core::Frontier now = latest_frontier();
    const Directory &directory = directory_of(router);
    const bool *is_found = nullptr;
    bool has_changes = true;
    // If changes are lost, each consumer is to find that out for itself.
    bool is_drained = !pg::attempt_on_data([&] {
        Reader reader(source, router.routed_through, now);
        has_changes = reader.backlog().batches > 0;
        is_found = has_changes ? values_in(reader, directory) : nullptr;
    });
    pg::Vector<ConsumerId> concerned;
    for (int i = 0; has_changes && i < directory.members.size(); i++)
        if (!is_found || is_concerned(directory.members[i].route, directory.places[i], is_found))
            concerned.push_back(directory.members[i].consumer);
    int waiting = router.concerned.size();
    record(router, concerned, has_changes ? now : router.routed_through, is_drained);
    if (has_changes || has_news || router.concerned.size() != waiting)
        routers.put(router);
    return {adopts ? router.concerned : concerned, router.concerned.size() > concerned.size()};
}

void remove_unused_routes() {
    for (const Router &router : routers.select({}))
        if (pg::try_lock(pg::Lock::Route, router.source, ExclusiveLock) && !find_source(router.source)) {
            routes.remove({router.source});
            routers.remove({router.source});
        }
}

} // namespace trickle::feed
