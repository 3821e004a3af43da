#include "scheduler/timetable.hpp"

#include "core/hash.hpp"
#include "pg/fence.hpp"
#include "pg/values/packing.hpp"
#include "pg/session/process.hpp"
#include "pg/ddl/version.hpp"
#include "table/definition/definition.hpp"
#include "table/refresh/state.hpp"
#include "table/rollups/partitioning.hpp"

namespace trickle::scheduler {

namespace {

core::Zone::Offsets zone_offsets(const void *rules, int64_t time) noexcept {
    pg_time_t at = time, boundary;
    long before, after;
    int is_summer_before, is_summer_after;
    int found = pg_next_dst_boundary(&at, &before, &is_summer_before, &boundary, &after, &is_summer_after,
                                     static_cast<const pg_tz *>(rules));
    return found > 0 ? core::Zone::Offsets{before, boundary, after} : core::Zone::Offsets{found == 0 ? before : 0};
}

} // namespace

std::string_view Timetable::read_and_pack() {
    pg::Vector<Oid> all, deferred;
    pg::Vector<table::Definition> definitions =
        pg::is_usable() ? table::all_definitions() : pg::Vector<table::Definition>();
    for (const table::Definition &definition : definitions) {
        all.push_back(definition.table);
        if (definition.mode != table::RefreshMode::Immediate)
            deferred.push_back(definition.table);
    }
    pg::Packer out;
    bool has_timed_table = false;
    for (const table::Definition &definition : definitions) {
        // A table that was dropped a moment ago has no state.
        std::optional<table::State> state = table::find_state(definition.table);
        if (!state || !definition.is_schedulable())
            continue;
        pg::Vector<feed::Subscription> subscriptions = feed::subscriptions_of(definition.table);
        // An upstream table counts by its own name too, and not only by those of its partitions.
        for (const feed::Subscription &each : subscriptions.copy())
            if (Oid parent = table::stream_table_of(each.source);
                OidIsValid(parent) && std::ranges::count(subscriptions, parent, &feed::Subscription::source) == 0)
                subscriptions.push_back({definition.table, parent, nullptr});
        bool is_polled = state->is_polled || definition.frozen;
        core::Agenda::Table own = {
            .id = definition.table,
            .schedule = definition.parsed_schedule(),
            .data_timestamp =
                state->data_snapshot ? std::optional(pg::unix_time(state->data_snapshot->time)) : std::nullopt,
            .polled = is_polled,
            .follows_one_table = subscriptions.size() == 1 && all.contains(subscriptions[0].source) && !is_polled,
            .owner = pg::class_of(definition.table, nullptr).value_or(FormData_pg_class{}).relowner};
        has_timed_table |= own.schedule.is_timed();
        // A writer leaves nothing to do for an IMMEDIATE table, and looking would hold up the next one.
        subscriptions.keep_if([&](const feed::Subscription &each) {
            return definition.mode != table::RefreshMode::Immediate || deferred.contains(each.source);
        });
        out << std::string_view(reinterpret_cast<const char *>(&own), sizeof own) << definition.setting("TimeZone")
            << int64{subscriptions.size()};
        for (const feed::Subscription &subscription : subscriptions)
            out << int64{subscription.source} << int64{!subscription.route.empty()};
    }
    return has_timed_table ? out.bytes() : std::string_view();
}

Timetable Timetable::unpack(std::string_view bytes) {
    Timetable timetable;
    for (pg::Unpacker in(bytes); !in.at_end();) {
        core::Agenda::Table &table = timetable.tables.push_back({});
        memcpy(&table, in.bytes().data(), sizeof table);
        const pg_tz *zone = pg_tzset(in.string());
        table.zone = {zone ? zone_offsets : nullptr, zone};
        pg::Vector<Oid> &sources = timetable.sources.push_back({});
        pg::Vector<Oid> &routed = timetable.routed.push_back({});
        for (int64 left = in.number(); left > 0; left--) {
            auto source = static_cast<Oid>(in.number());
            (in.number() != 0 ? routed : sources).push_back(source);
        }
    }
    // A router's round costs about as much as a refresh.
    constexpr int min_routed = 8;
    pg::Vector<Oid> all;
    for (const pg::Vector<Oid> &routed : timetable.routed)
        all.append(routed);
    std::ranges::sort(all);
    for (int i = 0; i < timetable.tables.size(); i++)
        timetable.routed[i].keep_if([&](Oid source) {
            return std::ranges::upper_bound(all, source) - std::ranges::lower_bound(all, source) >= min_routed ||
                   (timetable.sources[i].push_back(source), false);
        });
    return timetable;
}

core::Agenda *Timetable::make_agenda(const core::Agenda *previous) const {
    pg::Vector<core::Edge> edges;
    for (std::size_t downstream = 0; const pg::Vector<Oid> &own : sources) {
        for (Oid source : own)
            if (const auto *upstream = std::ranges::find(tables, source, &core::Agenda::Table::id);
                upstream != tables.end())
                edges.push_back({static_cast<std::size_t>(upstream - tables.begin()), downstream});
        downstream++;
    }
    core::Memory &memory = pg::arena();
    return pg::make_core<core::Agenda>(memory, tables.span(), edges.span(), previous, pg::now(), memory);
}

} // namespace trickle::scheduler
