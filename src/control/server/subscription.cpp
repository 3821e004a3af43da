#include "control/server/subscription.hpp"

#include "control/server/follower.hpp"
#include "feed/source.hpp"
#include "live/subscribers/subscription.hpp"
#include "pg/values/packing.hpp"

namespace trickle::control {

namespace {

constexpr int max_queries = 100;
/// How long its results may be out of step.
constexpr core::Microseconds longest_hold = 250 * core::millisecond;

/// What one call leaves for the next.
struct Position {
    /// Since when its results have been out of step; zero if they are not.
    core::Microseconds held_since = 0;
    /// No older than the snapshot under which its queries were last run for it alone. The stored results may be.
    std::optional<core::Frontier> floor = {};
    pg::Vector<std::string_view> resume_tokens = {};

    static Position from(std::string_view bytes) {
        pg::Unpacker in(bytes);
        Position position{in.number()};
        if (std::string_view floor = in.bytes(); floor.data())
            position.floor = feed::frontier_from(pg::varlena_datum(floor));
        while (!in.at_end())
            position.resume_tokens.push_back(in.bytes());
        return position;
    }

    std::string_view bytes() const {
        pg::Packer out;
        out << held_since << (floor ? pg::payload(feed::frontier_datum(*floor)) : std::string_view());
        for (std::string_view token : resume_tokens)
            out << token;
        return out.bytes();
    }
};

pg::Vector<Follower> admit_all(const Request &request, Position &position, const live::TokenSigner &signer,
                               Blame &blame) {
    pg::Vector<Follower> followers;
    for (std::string_view token : position.resume_tokens) {
        blame.query = followers.size();
        followers.push_back(Follower::admit(request, nullptr, "", token, signer, blame));
    }
    if (request.is_poll)
        return followers;
    constexpr const char *members[] = {"type", "id", "token", "queries"};
    pg::Vector<pg::Options> queries = pg::Options(pg::Json{request.argument}.jsonb(), members).objects("queries");
    if (queries.empty() || queries.size() > max_queries)
        pg::Options::refuse("queries", psprintf("Give 1 to %d.", max_queries));
    for (const pg::Options &query : queries) {
        blame = {false, followers.size()};
        const char *name = query.string("name"), *resume_token = query.string("resume_token");
        followers.push_back(Follower::admit(request, name ? name : "",
                                            query.has("parameters") ? query.json("parameters").source : "",
                                            resume_token ? resume_token : "", signer, blame));
        position.resume_tokens.push_back(pg::payload(signer.write(followers.back().token)));
    }
    return followers;
}

/// The latest snapshot through which all have come. Empty if that is not known of one.
std::optional<core::Frontier> reached_by(std::span<const live::Deliveries> all) {
    std::optional<core::Frontier> least = all[0].through;
    for (const live::Deliveries &each : all)
        least = !least || !each.through ? std::nullopt : least->sees_all_of(*each.through) ? each.through : least;
    return least;
}

/// Whether the stored results can be given as they are.
bool are_level(std::span<const live::Deliveries> all, const Position &position) {
    std::optional<core::Frontier> reached = reached_by(all);
    auto has_passed = [&](const std::optional<core::Frontier> &other) {
        return reached && other && reached->sees_all_of(*other);
    };
    return (all.size() == 1 && !position.floor) ||
           std::ranges::all_of(all, [](const live::Deliveries &each) { return each.events.empty(); }) ||
           ((!position.floor || has_passed(position.floor)) &&
            std::ranges::all_of(all, has_passed, &live::Deliveries::since));
}

/// Whether its client has rows from run_queries(), which may be newer than the stored ones.
bool may_be_ahead(const Follower &follower) {
    return follower.token.sequence > 0 && follower.token.place.result == 0;
}

/// Replaces what has been found with whole results of one new snapshot. Returns false if a policy has just changed.
bool run_queries(std::span<const Follower> followers, std::span<live::Deliveries> all, const live::TokenSigner &signer,
                 Blame &blame) {
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    for (blame.query = 0; std::cmp_less(blame.query, all.size()); blame.query++) {
        auto [subscriber, token] = followers[blame.query];
        live::Result result = {};
        std::optional<live::Rows> rows = subscriber.fetch(result, snapshot);
        if (!rows)
            break;
        // No stored result has this place, so the next event is a RESET too.
        token.place = {};
        token.expires_at = GetCurrentTimestamp() + subscriber.definition.token_ttl;
        live::Deliveries &found = all[blame.query];
        found.events = {live::whole_result(*rows, signer, token, false)};
        found.events[0].snapshot = found.through = result.frontier;
    }
    UnregisterSnapshot(snapshot);
    return std::cmp_equal(blame.query, all.size());
}

std::string_view json_of(std::span<const live::Deliveries> all) {
    StringInfo out = makeStringInfo();
    std::optional<core::Frontier> reached = reached_by(all);
    appendStringInfo(out, R"("snapshot":%s)",
                     pg::Json::string(reached ? live::snapshot_text(*reached) : nullptr).source);
    if (std::ranges::all_of(all, [](const live::Deliveries &each) { return each.events.empty(); }))
        return out->data;
    for (const live::Deliveries &found : all) {
        pg::append(out, &found == all.data() ? R"(,"results":[)" : ",");
        if (found.events.empty()) {
            pg::append(out, "null");
            continue;
        }
        appendStringInfo(out, R"({"resume_token":"%s","events":)",
                         TextDatumGetCString(found.events.back().resume_token));
        for (const live::Delivery &event : found.events) {
            pg::append(out, &event == found.events.begin() ? "[" : ",");
            append_event(out, event);
        }
        pg::append(out, "]}");
    }
    pg::append(out, "]");
    return {out->data, static_cast<std::size_t>(out->len)};
}

} // namespace

Response serve_subscription(const Request &request, Blame &blame) {
    live::TokenSigner signer;
    Position position = request.is_poll ? Position::from(request.place) : Position{};
    pg::Vector<Follower> followers = admit_all(request, position, signer, blame);
    core::Frontier wanted = feed::latest_frontier();
    if (!request.is_poll && std::ranges::any_of(followers, may_be_ahead))
        position.floor = wanted;
    pg::Vector<live::Deliveries> all;
    StringInfo watches = makeStringInfo();
    for (const Follower &follower : followers) {
        blame.query = all.size();
        append_watch(watches, all.push_back(follower.deliver(request, signer, wanted)));
    }

    if (are_level(all.span(), position)) {
        position.floor.reset();
    } else {
        position.held_since = position.held_since != 0 ? position.held_since : pg::now();
        if (pg::now() < position.held_since + longest_hold ||
            !run_queries(followers.span(), {all.begin(), all.end()}, signer, blame))
            return {503, event_stream_type, {}, position.bytes()};
        position.floor = all[0].through;
    }
    position.held_since = 0;
    for (int i = 0; i < all.size(); i++)
        if (!all[i].events.empty())
            position.resume_tokens[i] = pg::payload(all[i].events.back().resume_token);
    return {200,
            event_stream_type,
            json_of(all.span()),
            position.bytes(),
            {watches->data, static_cast<std::size_t>(watches->len)}};
}

void release_subscriptions(std::string_view place, bool is_of_socket) {
    live::TokenSigner signer;
    for (std::string_view token :
         is_of_socket ? Position::from(place).resume_tokens : pg::Vector<std::string_view>{place})
        live::release_subscription(signer.read(token).subscription);
}

} // namespace trickle::control
