#include "relay/insertions/dead_letters.hpp"

#include "core/hash.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "relay/delivery/delivery.hpp"
#include "relay/insertions/insertions.hpp"
#include "relay/log/epochs.hpp"

namespace trickle::relay {

namespace {

using State = Poison::State;

constexpr int max_placed_at_once = 1000;

struct Found {
    Place place;
    std::optional<uint64> partition_hash;
    bool is_marker;
    /// An array of it, as a handler would get it.
    Datum changes;
};

/// Among the rows after one place, and up to a position.
std::optional<Found> search(const Standing &share, const char *change_id, Place after, int64 through) {
    MemoryContext context = CurrentMemoryContext;
    std::optional<Found> found;
    auto take = [&](const Change &change) {
        if (pg::payload(change.get(Change::id)) == change_id)
            found = pg::in_context(context, [&] {
                JsonbValue object = pg::json_tree(change_as_json(change));
                return Found{{change.number(Change::position), change.number(Change::ordinal)},
                             change.partition_hash,
                             !change[Change::relation] || pg::payload(change.get(Change::op)) == "SCHEMA",
                             pg::jsonb_datum(pg::json_array({&object, 1}))};
            });
        return !found && change.number(Change::position) <= through;
    };
    deliver(share, after, true, Sink::of(take));
    return found;
}

/// Most ids say where the change is. Any other is nearly always in the latest page.
std::optional<Found> find_unacknowledged(const Standing &share, const char *change_id) {
    std::optional<ChangeName> name = ChangeName::of(change_id);
    if (std::optional<int64> position =
            name ? position_of(share.progress, *name, cursor_of(share).passed()) : std::nullopt)
        if (std::optional<Found> found = search(share, change_id, {*position, name->ordinal - 1}, *position - 1))
            return found;
    Hint hint = share.hint();
    int64 through = hint.delivered != 0 ? hint.delivered : PG_INT64_MAX;
    std::optional<Found> found = search(share, change_id, hint.page, through);
    return found || hint.page <= cursor_of(share) ? found : search(share, change_id, {}, through);
}

bool is_spent(const Poison &letter, const Standing &standing) {
    std::span<Partition> partitions = standing.partitions.span();
    int64 own = partitions.empty() ? 0 : partitions[letter.row_hash % partitions.size()].position;
    return letter.replayed_at != 0 && letter.replayed_at <= std::max(own, standing.position());
}

} // namespace

void reject_change(const Standing &share, const char *change_id, const char *reason) {
    feed::ConsumerId group = share.group.id;
    std::optional<Found> found = find_unacknowledged(share, change_id);
    if (!found) {
        // A call that is made again has nothing left to do.
        if (std::ranges::count(poisons_named(group, change_id), State::Quarantined, &Poison::state) == 0)
            ereport(
                ERROR, errcode(pg::invalid_position),
                errmsg("cannot reject a change that %s has not been given, or has acknowledged",
                       share.group.description()),
                errhint("Give the change_id of a row that you have read under this token, before you acknowledge it."));
        return;
    }
    if (found->is_marker || (share.seat && !found->partition_hash))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("cannot reject a marker, or a change that is for all partitions"),
                errhint("Acknowledge it, or pause the group until it can be handled."));
    change_hint(share.hint_key(), [&](Hint &hint) { hint.page = found->place; });
    if (std::optional<Poison> replayed = DeadLetters(share.group).replayed_at(found->place.position)) {
        pg::lock(pg::Lock::Cursor, group, ExclusiveLock);
        return end_replay(group, replayed->place, reason);
    }

    // The halves of an update have one place, and so have the rows of two snapshots.
    RecordPlace place{found->place.position, found->place.ordinal, std::string_view(change_id).ends_with(":new")};
    while (find_poison(group, place))
        place.part += 2;
    store_poison(
        group, {place, State::Quarantined, InvalidOid, found->partition_hash.value_or(0), core::hash_bytes(change_id)});
    store_poison_row(group, place, {change_id, 0, reason, found->changes});
}

bool resolve_dead_letter(const Group &group, const char *change_id, Remedy remedy) {
    Standing standing = Standing::of(lock_group(group, ShareLock));
    pg::lock(pg::Lock::Cursor, group.id, ExclusiveLock);
    pg::Vector<Poison> letters = poisons_named(group.id, change_id);
    letters.keep_if([&](const Poison &letter) { return !is_spent(letter, standing); });
    for (const Poison &letter : letters)
        if (remedy == Remedy::Drop)
            remove_poison(group.id, letter.place);
        else if (letter.state != State::Due)
            store_poison(group.id, letter.in(State::Due));
    if (remedy == Remedy::Replay && !letters.empty())
        ask_for_insertion(group, InvalidOid);
    return !letters.empty();
}

bool has_dead_letters(const Standing &standing) {
    return first_poison_in(standing.group.id, State::Quarantined) ||
           !std::ranges::all_of(poisons_in(standing.group.id, State::Due),
                                [&](const Poison &letter) { return is_spent(letter, standing); });
}

bool place_dead_letters(feed::ConsumerId group, LogWriter &log) {
    pg::Vector<Poison> letters = poisons_in(group, State::Due);
    letters.keep_if([](const Poison &letter) { return letter.replayed_at == 0; });
    std::ranges::sort(letters, {}, &Poison::place);
    for (Poison &letter : letters.span().first(std::min(letters.size(), max_placed_at_once))) {
        letter.replayed_at = log.append_empty();
        store_poison(group, letter);
    }
    return letters.size() <= max_placed_at_once;
}

void forget_replayed(const Standing &standing) {
    for (const Poison &letter :
         standing.group.is_plain() ? poisons_in(standing.group.id, State::Due) : pg::Vector<Poison>())
        if (is_spent(letter, standing))
            remove_poison(standing.group.id, letter.place);
}

void replay_anew(const Standing &standing) {
    forget_replayed(standing);
    if (!standing.group.is_plain() || !first_poison_in(standing.group.id, State::Due))
        return;
    for (const Poison &letter : poisons_in(standing.group.id, State::Due))
        store_poison(standing.group.id, letter.in(State::Due));
    ask_for_insertion(standing.group, InvalidOid);
}

bool DeadLetters::look_up(const Change &change) {
    int64 position = change.number(Change::position);
    if (position > next_)
        next_ = first_poison_from(group_, position).value_or(Poison{{PG_INT64_MAX}}).place.position;
    if (position != next_)
        return false;
    // It may have been rejected whole, by a reader that had both of its partitions.
    std::string_view id = pg::payload(change.get(Change::id));
    std::string_view whole = id.ends_with(":old") || id.ends_with(":new") ? id.substr(0, id.rfind(':')) : id;
    return std::ranges::any_of(poisons_at(group_, position, change.number(Change::ordinal)), [&](const Poison &letter) {
        return letter.name_hash == core::hash_bytes(id) || letter.name_hash == core::hash_bytes(whole);
    });
}

std::optional<Poison> DeadLetters::replayed_at(int64 position) {
    if (!due_) {
        due_ = pg::in_context(context_, [&] { return poisons_in(group_, State::Due); });
        std::ranges::sort(*due_, {}, &Poison::replayed_at);
    }
    const Poison *found = std::ranges::lower_bound(*due_, position, {}, &Poison::replayed_at);
    return found != due_->end() && found->replayed_at == position ? std::optional(*found) : std::nullopt;
}

void replay_letter(const Poison &letter, Change &change) {
    Jsonb *changes = DatumGetJsonbP(get_poison_row(letter.group, letter.place).changes);
    Change stored = change_from_json(pg::jsonb_datum(*getIthJsonbValueFromContainer(&changes->root, 0)));
    std::copy(stored.fields.begin() + Change::id, stored.fields.end(), change.fields.begin() + Change::id);
    change.partition_hash = letter.row_hash;
}

} // namespace trickle::relay
