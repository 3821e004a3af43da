#include "sync/destination/tenancy.hpp"

#include "sync/mapping/renderer.hpp"
#include "pg/fence.hpp"

namespace trickle::sync {

namespace {

using Tenure = Target::Tenure;

/// The view shows only the message, so that has the remedy too.
void refuse_target(const Link &link, const Target &target, const char *problem) {
    ereport(ERROR, errcode(pg::target_in_use),
            errmsg("target \"%s\" at server \"%s\" %s; to delete what it holds, set \"on_existing\" to \"replace\"",
                   target.name, link.endpoint().name, problem),
            errhint("Or empty it if it is nobody's, or name another in the option \"targets\"."));
}

constexpr const char *not_empty = "is not empty, and nothing shows that this sync wrote what it has";

} // namespace

Finding Finding::at(Link &link, bool (*is_wanted_elsewhere)()) {
    Finding found;
    found.is_intact = link.read_checkpoint(found.text, is_wanted_elsewhere);
    found.is_displaced = std::string_view(found.text.data()).starts_with(TRICKLE_DISPLACED);
    found.lost_tables = found.is_intact || found.is_displaced ? pg::Vector<Oid>() : link.lost_tables();
    found.is_intact &= !found.is_displaced;
    found.bookmark = Bookmark::parse(found.text.data() + (found.is_displaced ? strlen(TRICKLE_DISPLACED) : 0));
    return found;
}

Tenancy Tenancy::of(const Generation &generation) {
    Tenancy tenancy{generation.targets(), present_instance(), generation.settings().replaces_existing};
    // The live generation may have made its first claim since the rebuild began.
    if (std::optional<Generation> live = Generation::find(generation.definition.name, false))
        tenancy.targets.take_tenures_of(live->targets());
    TextStore store;
    for (const relay::Group &group : relay::all_groups())
        if (group.is_sync)
            tenancy.syncs.push_back(store.keep(Definition::of(group).name).data);
    return tenancy;
}

const char *Tenancy::objection_to(const Finding &live) const {
    if (may_replace || live.text[0] == '\0')
        return nullptr;
    if (!live.bookmark)
        return "the destination's checkpoint is not one of this version of trickle; to take its place, set "
               "\"on_existing\" to \"replace\"";
    if (live.bookmark->instance == instance || targets.has(Tenure::Inherited))
        return nullptr;
    return "the destination's checkpoint is that of another database's sync with this name; to take its place, set "
           "\"on_existing\" to \"replace\"";
}

bool Tenancy::require_free(Link &link, const Finding &live) const {
    if (const char *objection = objection_to(live))
        ereport(ERROR, errcode(pg::target_in_use), errmsg("server \"%s\": %s", link.endpoint().name, objection),
                errhint("Or give the sync another name."));
    if (may_replace)
        return true;
    bool displaces = false;
    for (const Target &target : targets.all) {
        std::optional<TrickleOccupancy> found = link.inspect(targets.index_of(&target));
        // A module that cannot be asked has only the checkpoint to show for it.
        if (target.tenure != Tenure::New && (found ? found->is_own : live.bookmark && !live.is_displaced))
            continue;
        if (!found && !link.endpoint().module->scan)
            refuse_target(link, target, "may be in use, and the destination's module cannot tell");
        if (!found) {
            link.scan(targets.index_of(&target),
                      [&](const TrickleRecord &) { refuse_target(link, target, not_empty); });
            continue;
        }
        if (std::string_view other = found->other_sync; !other.empty()) {
            // Dropping a sync does not reach its destination, so one of this database's may be there by name only.
            std::optional<Bookmark> theirs = Bookmark::parse(found->other_checkpoint);
            bool is_local = theirs && theirs->instance == instance;
            if (!is_local || std::ranges::count(syncs, other) > 0)
                refuse_target(link, target,
                              psprintf("belongs to sync \"%s\"%s", link.endpoint().fit_to_show(found->other_sync),
                                       theirs && !is_local ? " of another database" : ""));
            displaces = true;
        }
        if (found->has_rows)
            refuse_target(link, target, not_empty);
    }
    return displaces;
}

} // namespace trickle::sync
