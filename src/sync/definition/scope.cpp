#include "sync/definition/scope.hpp"

#include "pg/session/roles.hpp"
#include "relay/insertions/insertions.hpp"
#include "relay/streams/capture.hpp"
#include "sync/mapping/mapper.hpp"

namespace trickle::sync {

pg::Vector<Oid> changed_tables(const Generation &live) {
    pg::Vector<Oid> changed;
    pg::run_as(live.owner(), [&] {
        Mapper mapper(live);
        auto compare = [&](const relay::Shape &shape, int64 version, bool is_news) {
            for (const relay::Table &table : shape.tables)
                if ((is_news && table.has_other_rows) || mapper.of(table, version).news != Mapper::News::Nothing)
                    changed.intern(table.root);
            for (const Target &target : mapper.targets().all)
                if (!shape.find(target.table))
                    changed.intern(target.table);
        };
        int64 position = live.standing.position();
        for (std::optional<relay::SchemaVersion> version;
             (version = relay::schema_version_after(live.group().stream, position));)
            compare(live.standing.selection.applied_to(version->shape), position = version->position, true);
        compare(live.present_shape(), PG_INT64_MAX, false);
    });
    changed.keep_if([&](Oid table) { return !live.stale_tables.contains(table); });
    return changed;
}

namespace {

bool is_among(Oid table, const Generation &live, std::span<const Oid> tables) {
    return live.stale_tables.contains(table) || std::ranges::count(tables, table) > 0;
}

/// Whether its destination has a whole snapshot, and it can read every change since.
bool is_unbroken(const Generation &live) {
    return live.number != 0 && !live.definition.is_staged && !live.awaits_snapshot() && !live.standing.loss_ahead() &&
           !live.standing.mismatch(true) && (live.halt == Halt::None || live.halt == Halt::MappingChanged);
}

} // namespace

bool can_go_on_without(const Generation &live, std::span<const Oid> tables) {
    return is_unbroken(live) && live.endpoint().can(TRICKLE_PARTIAL_SWAP) &&
           std::ranges::any_of(live.targets().all,
                               [&](const Target &target) { return !is_among(target.table, live, tables); });
}

pg::Vector<Target> sound_targets(const Generation &live, std::span<const Oid> concerned) {
    if (live.is_for_log() ? !is_unbroken(live) : !can_go_on_without(live, concerned))
        return {};
    pg::Vector<Target> sound = live.targets().all;
    pg::Vector<Oid> unfilled = relay::backfills_of(live.group());
    sound.keep_if([&](const Target &target) {
        return target.tenure == Target::Tenure::Held && !is_among(target.table, live, concerned) &&
               !unfilled.contains(target.table);
    });
    for (Target &target : sound)
        target.kept_from = target.kept_from != 0 ? target.kept_from : live.number;
    return sound;
}

void keep_rows(Targets &targets, std::span<const Target> sound) {
    for (Target &target : targets.all) {
        auto old = std::ranges::find_if(
            sound, [&](const Target &other) { return other.maps_like(target) && other.has_lineage_of(target); });
        target.kept_from = old == sound.end() ? 0 : old->kept_from;
    }
}

bool lacks_tables(const Generation &staged) {
    pg::Vector<Oid> kept = staged.left_out();
    std::optional<Generation> live = kept.empty() ? std::nullopt : Generation::find(staged.definition.name, false);
    return live && (live->halt == Halt::AwaitingRebuild ||
                    std::ranges::any_of(kept, [&](Oid table) { return live->stale_tables.contains(table); }));
}

} // namespace trickle::sync
