// Redis: one key for each row, target:id. One script checks the checkpoint, writes a batch, and moves the checkpoint.
// A batch that is large, or part of a larger transaction, goes in a MULTI with that script last.
#include "destinations/options.hpp"
#include "destinations/redis/client.hpp"

#include <algorithm>
#include <deque>
#include <utility>

namespace trickle::destination::redis {

namespace {

// In each script, KEYS[1] is the checkpoint and ARGV[1] what it must be. A script that fails keeps what it has written,
// so none uses a command that a key's type could make fail, and the checkpoint is written last. They are sent whole,
// which costs little beside a batch and leaves nothing to be lost in a restart.
constexpr std::string_view fence = "if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end\n";

/// ARGV: the next checkpoint or '', how many keys to delete, whether the others are hashes, their time to live or '',
/// and then for each of them its value, or its number of strings and those. Redis holds only a script's first write
/// against maxmemory, and lets one that needs no memory pass, so where DEL would come first the checkpoint is written
/// as it is.
constexpr std::string_view write_script = R"(
    local first, at = tonumber(ARGV[3]) + 2, 6
    if ARGV[4] == 'hash' and first <= #KEYS then
        redis.call('SET', KEYS[1], ARGV[1])
        for i = first, #KEYS do
            local last = at + tonumber(ARGV[at])
            redis.call('DEL', KEYS[i])
            if last > at then redis.call('HSET', KEYS[i], unpack(ARGV, at + 1, last)) end
            at = last + 1
        end
    else
        local keys, values, pairs = KEYS, ARGV, {}
        for start = first, #keys, 500 do
            local size = 0
            for i = start, math.min(start + 499, #keys) do
                pairs[size + 1], pairs[size + 2] = keys[i], values[i - first + at]
                size = size + 2
            end
            redis.call('MSET', unpack(pairs, 1, size))
        end
    end
    if ARGV[5] ~= '' then for i = first, #KEYS do redis.call('EXPIRE', KEYS[i], ARGV[5]) end end
    for i = 2, first - 1, 1000 do redis.call('UNLINK', unpack(KEYS, i, math.min(i + 999, first - 1))) end
    if ARGV[2] ~= '' then redis.call('SET', KEYS[1], ARGV[2]) end
    return 1)";

/// KEYS: pairs of a staged key and a live one, which becomes like it.
constexpr std::string_view copy_script = R"(
    for i = 2, #KEYS, 2 do
        if redis.call('COPY', KEYS[i], KEYS[i + 1], 'REPLACE') == 0 then redis.call('UNLINK', KEYS[i + 1]) end
    end
    return 1)";

/// KEYS[2] is a hash of each target's sync. ARGV: how this displaces another or '' if it may not, this sync's name, and
/// its targets.
constexpr std::string_view own_script = R"(
    local owners = redis.call('HGETALL', KEYS[2])
    local function within(a, b) return (a .. ':'):sub(1, #b + 1) == b .. ':' end
    local taken = {}
    for i = 1, #owners, 2 do
        local target, sync = owners[i], owners[i + 1]
        local is_taken = sync == ARGV[3]
        for j = 4, #ARGV do is_taken = is_taken or within(target, ARGV[j]) or within(ARGV[j], target) end
        local key = 'trickle:checkpoint:' .. sync
        local text = is_taken and sync ~= ARGV[3] and redis.call('GET', key)
        if text and ARGV[2] == '' then return 0 end
        if text and text:sub(1, #ARGV[2]) ~= ARGV[2] then redis.call('SET', key, ARGV[2] .. text) end
        if is_taken then taken[#taken + 1] = target end
    end
    for _, target in ipairs(taken) do redis.call('HDEL', KEYS[2], target) end
    for j = 4, #ARGV do redis.call('HSET', KEYS[2], ARGV[j], ARGV[3]) end
    return 1)";

/// EXEC goes on past a command that fails. So each step of a transaction counts itself in a key, and its script runs
/// only if all the scripts before it have, and so has the MSET that is part of the step.
std::string chained(std::string_view script, const std::string &key, int step, bool follows_mset, bool is_last) {
    std::string steps = "'" + key + "'", msets = "'" + key + ":mset'", count = std::to_string(step);
    auto require = [&](const std::string &name) {
        return "if redis.call('GET', " + name + ") ~= '" + count + "' then return 0 end\n";
    };
    return (step > 0 ? require(steps) : "") + (follows_mset ? require(msets) : "") + "local done = (function()" +
           std::string(script) + " end)()\n" +
           (is_last ? "redis.call('DEL', " + steps + ", " + msets + ")"
                    : "redis.call('SET', " + steps + ", '" + std::to_string(step + 1) + "')") +
           " return done";
}

/// From this many rows on, it pays to keep them out of Lua.
constexpr std::size_t least_for_mset = 100;

/// Redis holds the commands of a transaction in memory, and serves nobody else while it runs them.
constexpr std::size_t max_queued_keys = 500'000, max_queued_bytes = std::size_t{256} << 20;

constexpr std::string_view rename_script = "redis.call('RENAME', KEYS[1], KEYS[2]) return 1";

constexpr std::string_view owners_key = "trickle:targets";

bool has(std::string_view text, std::string_view part) {
    return text.find(part) != std::string_view::npos;
}

class Connection {
  public:
    explicit Connection(const Host &host);

    Checkpoint read_checkpoint();
    Occupancy inspect(std::uint32_t target);
    void claim(const TrickleClaim &claim);
    bool write(const TrickleBatch &batch);
    void scan(std::uint32_t target);
    void look_up(std::uint32_t target, std::span<const TrickleRecord> keys);
    std::string list_keys(std::uint32_t target, std::string cursor);
    void swap_in(const char *expected);

  private:
    std::string checkpoint_key(bool is_staged) const { return checkpoint_key(is_staged, host_.sync.name); }
    static std::string checkpoint_key(bool is_staged, std::string_view sync);
    std::string text_at(const std::string &key) { return std::string(view(text_of(client_.run({"GET", key}).get()))); }
    std::string staged_prefix() const { return "trickle:staged:" + hash_of(host_.sync.name) + ":"; }
    std::string step_key() const { return "trickle:step:" + hash_of(checkpoint_key(host_.sync.is_staged)); }
    std::string prefix_of(std::uint32_t target, bool is_staged) const;
    /// Throws Fenced unless the checkpoint is as expected.
    void run_script(std::string_view script, std::string_view expected, const Command &keys, const Command &arguments,
                    bool is_busy = false);
    void send_script(std::string_view script, std::string_view expected, const Command &keys, const Command &arguments);
    /// `rows` has keys and values in turn, which the script is spared.
    void queue_write(const TrickleBatch &batch, const Command &keys, const Command &arguments, Command rows,
                     bool may_wait);
    void run_queued(bool is_busy = false);
    void remove(std::string_view expected, const Command &keys, std::string_view next = "");
    /// Calls `visit(keys)` for the next few, if there are any. Returns the cursor, which is empty at both ends.
    template <class Visit>
    std::string some_keys(const std::string &prefix, const std::string &cursor, Visit visit);
    /// Calls `visit(keys)` for some at a time, until there are no more or `is_done` is set.
    template <class Visit>
    void each_key(const std::string &prefix, Visit visit, const bool &is_done = false);
    void own_targets(std::string_view expected, bool may_displace);
    void require_no_eviction(std::string_view expected);
    bool fits(const TrickleRecord &record) const;
    void report_hash(std::uint32_t target, std::string_view id, const redisReply *fields) const;
    void report_rows(std::uint32_t target, const Command &keys);

    const Host &host_;
    Client client_{host_};
    bool is_hashed_ = host_.sync.format == TRICKLE_FORMAT_COLUMNS;
    bool has_claimed_ = false;
    /// What is in the open MULTI, which makes the batches of one transaction show together.
    struct Queued {
        int scripts = 0;
        int unread_replies = 0;
        std::size_t keys = 0, bytes = 0;
    } queued_;
    std::size_t max_value_size_ = std::size_t{512} * 1024 * 1024;
};

Connection::Connection(const Host &host) : host_(host) {
    for (const TrickleTarget &target : host.targets())
        if ((std::string(target.name) + ":").starts_with("trickle:"))
            throw Failure("the keys that begin with \"trickle:\" are trickle's own; name another target");
    if (has(client_.info("cluster"), "cluster_enabled:1"))
        throw Failure("Redis Cluster is not supported, since a script cannot write to several of its slots");
    if (std::string limit = client_.setting("proto-max-bulk-len"); !limit.empty())
        max_value_size_ = std::stoull(limit);
}

std::string Connection::checkpoint_key(bool is_staged, std::string_view sync) {
    return std::string(is_staged ? "trickle:staged-checkpoint:" : "trickle:checkpoint:").append(sync);
}

std::string Connection::prefix_of(std::uint32_t target, bool is_staged) const {
    return (is_staged ? staged_prefix() : "") + host_.targets()[target].name + ":";
}

void Connection::send_script(std::string_view script, std::string_view expected, const Command &keys,
                             const Command &arguments) {
    std::string text = std::string(fence).append(script), count = std::to_string(keys.size() + 1);
    std::string checkpoint = checkpoint_key(host_.sync.is_staged);
    Command command = {"EVAL", text, count, checkpoint};
    command.insert(command.end(), keys.begin(), keys.end());
    command.push_back(expected);
    command.insert(command.end(), arguments.begin(), arguments.end());
    client_.send(command);
}

void Connection::run_script(std::string_view script, std::string_view expected, const Command &keys,
                            const Command &arguments, bool is_busy) {
    send_script(script, expected, keys, arguments);
    if (client_.result(is_busy)->integer != 1)
        throw Fenced();
}

void Connection::queue_write(const TrickleBatch &batch, const Command &keys, const Command &arguments, Command rows,
                             bool may_wait) {
    std::string steps = step_key(), msets = steps + ":mset", step = std::to_string(queued_.scripts);
    if (queued_.scripts == 0) {
        // An MSET cannot check the checkpoint for itself.
        std::string checkpoint = checkpoint_key(host_.sync.is_staged);
        for (const Command &command :
             {Command{"WATCH", checkpoint}, {"GET", checkpoint}, {"DEL", steps, msets}, {"MULTI"}})
            client_.send(command);
        client_.result();
        if (view(text_of(client_.result().get())) != batch.expected)
            throw Fenced();
        client_.result();
        client_.result();
    }
    queued_.keys += keys.size() + rows.size() / 2;
    for (const Command *part : {&keys, &arguments, &std::as_const(rows)})
        for (std::string_view text : *part)
            queued_.bytes += text.size();
    bool is_full = queued_.keys > max_queued_keys || queued_.bytes > max_queued_bytes;
    bool is_last = is_full || batch.next || !may_wait, has_mset = !rows.empty();
    if (has_mset) {
        rows.insert(rows.begin(), {"MSET", msets, step});
        client_.send(rows);
    }
    send_script(chained(write_script, steps, queued_.scripts++, has_mset, is_last), batch.expected, keys, arguments);
    queued_.unread_replies += has_mset ? 2 : 1;
    if (is_full && may_wait && !batch.next)
        host_.warn("a transaction had more than 500,000 keys or 256 MB, so readers could see it in parts");
    if (is_last)
        return run_queued(true);
    for (host_.meanwhile(); queued_.unread_replies > 0; queued_.unread_replies--)
        client_.result();
}

void Connection::run_queued(bool is_busy) {
    Queued queued = std::exchange(queued_, {});
    if (queued.scripts == 0)
        return;
    client_.send({"EXEC"});
    if (is_busy)
        host_.meanwhile();
    for (; queued.unread_replies > 0; queued.unread_replies--)
        client_.result();
    Reply replies = client_.result();
    if (replies->type != REDIS_REPLY_ARRAY)
        throw Fenced();
    for (const redisReply *reply : elements_of(replies.get()))
        if (reply->type == REDIS_REPLY_ERROR)
            throw Failure(reply->str);
        else if (reply->type != REDIS_REPLY_STATUS && reply->integer != 1)
            throw Fenced();
}

void Connection::remove(std::string_view expected, const Command &keys, std::string_view next) {
    run_script(write_script, expected, keys, {next, std::to_string(keys.size()), "", ""});
}

template <class Visit>
std::string Connection::some_keys(const std::string &prefix, const std::string &cursor, Visit visit) {
    std::string pattern;
    for (char byte : prefix)
        (pattern += '\\') += byte;
    pattern += '*';
    Reply reply = client_.run({"SCAN", cursor.empty() ? "0" : cursor.c_str(), "MATCH", pattern, "COUNT", "500"});
    if (elements_of(reply.get()).size() != 2)
        throw Failure("it does not answer as Redis would");
    Command keys;
    for (const redisReply *key : elements_of(reply->element[1]))
        if (view(text_of(key)).starts_with(prefix))
            keys.push_back(view(text_of(key)));
    keys.empty() ? host_.pause() : visit(keys);
    std::string_view next = view(text_of(reply->element[0]));
    return std::string(next == "0" ? "" : next);
}

template <class Visit>
void Connection::each_key(const std::string &prefix, Visit visit, const bool &is_done) {
    std::string cursor;
    do
        cursor = some_keys(prefix, cursor, visit);
    while (!cursor.empty() && !is_done);
}

Checkpoint Connection::read_checkpoint() {
    Checkpoint found{text_at(checkpoint_key(host_.sync.is_staged))};
    if (has_claimed_)
        require_no_eviction("");
    return found;
}

Occupancy Connection::inspect(std::uint32_t target) {
    Occupancy found;
    std::string prefix = prefix_of(target, false);
    Reply reply = client_.run({"HGETALL", owners_key});
    std::span<redisReply *> owners = elements_of(reply.get());
    for (std::size_t i = 0; i + 1 < owners.size(); i += 2) {
        std::string other = std::string(view(text_of(owners[i]))) + ":";
        std::string_view sync = view(text_of(owners[i + 1]));
        if (sync == host_.sync.name)
            found.is_own |= prefix.starts_with(other);
        else if (prefix.starts_with(other) || other.starts_with(prefix))
            // During a swap it has only the staged one.
            for (bool is_staged : {true, false})
                if (std::string checkpoint = text_at(checkpoint_key(is_staged, sync)); !checkpoint.empty()) {
                    found.other_sync = sync;
                    found.other_checkpoint = checkpoint;
                }
    }
    each_key(
        prefix, [&](const Command &) { found.has_rows = true; }, found.has_rows);
    return found;
}

/// Nothing tells which rows Redis has evicted. So if it has evicted any key, the checkpoint goes too, and a snapshot
/// follows once the policy is mended.
void Connection::require_no_eviction(std::string_view expected) {
    std::string memory = client_.info("memory");
    if (!has(memory, "\nmaxmemory_policy:allkeys") || has(memory, "\nmaxmemory:0\r"))
        return;
    if (!expected.empty() && !has(client_.info("stats"), "\nevicted_keys:0\r"))
        remove(expected, {checkpoint_key(host_.sync.is_staged)});
    throw Failure("its maxmemory-policy lets it evict rows unnoticed; set it to noeviction, or to a volatile one");
}

void Connection::own_targets(std::string_view expected, bool may_displace) {
    Command arguments = {may_displace ? TRICKLE_DISPLACED : "", host_.sync.name};
    for (const TrickleTarget &target : host_.targets())
        arguments.emplace_back(target.name);
    run_script(own_script, expected, {owners_key}, arguments);
}

void Connection::claim(const TrickleClaim &claim) {
    require_no_eviction(claim.expected);
    if (std::string policy = client_.setting("maxmemory-policy"); policy.starts_with("allkeys"))
        host_.warn("its maxmemory-policy is " + policy +
                   ", so it may evict rows and be refused once it has a maxmemory");
    if (!host_.sync.is_staged)
        own_targets(claim.expected, claim.may_displace);
    remove(claim.expected, {}, claim.next);
    has_claimed_ = true;
}

/// A longer string would have Redis close the connection.
bool Connection::fits(const TrickleRecord &record) const {
    std::span values(record.values, record.values ? host_.targets()[record.target].column_count : 0);
    return record.document.size <= max_value_size_ &&
           std::ranges::all_of(values, [&](TrickleText value) { return value.size <= max_value_size_; });
}

bool Connection::write(const TrickleBatch &batch) {
    std::vector<std::string> prefixes;
    for (std::uint32_t target = 0; target < host_.targets().size(); target++)
        prefixes.push_back(prefix_of(target, host_.sync.is_staged));
    std::deque<std::string> texts;
    Command deleted, put,
        arguments = {batch.next ? batch.next : "", "", is_hashed_ ? "hash" : "",
                     host_.option("ttl") ? host_.option("ttl") : ""};
    std::vector<std::uint32_t> truncated;
    bool is_clean = true;
    for (const TrickleRecord &record : records_of(batch)) {
        if (record.flags & TRICKLE_RECORD_SUPERSEDED)
            continue;
        if (record.operation == TRICKLE_TRUNCATE) {
            truncated.push_back(record.target);
            continue;
        }
        if (!fits(record)) {
            host_.reject(&record - batch.records, "the row is larger than proto-max-bulk-len");
            is_clean = false;
        }
        (record.operation == TRICKLE_DELETE ? deleted : put)
            .push_back(texts.emplace_back(prefixes[record.target]).append(view(record.id)));
        if (record.operation == TRICKLE_DELETE)
            continue;
        std::size_t first = arguments.size();
        arguments.push_back(view(record.document));
        const TrickleTarget &target = host_.targets()[record.target];
        for (std::size_t i = 0; is_hashed_ && i < target.column_count; i++)
            if (record.values[i].data)
                arguments.insert(arguments.end(), {target.columns[i].name, view(record.values[i])});
        if (is_hashed_)
            arguments[first] = texts.emplace_back(std::to_string(arguments.size() - first - 1));
    }
    if (!is_clean)
        return false;
    // A TRUNCATE is done in steps anyway.
    if (!truncated.empty())
        run_queued();
    if (queued_.scripts == 0)
        require_no_eviction(batch.expected);
    for (std::uint32_t target : truncated)
        each_key(prefixes[target], [&](const Command &keys) { remove(batch.expected, keys); });
    arguments[1] = texts.emplace_back(std::to_string(deleted.size()));
    Command rows;
    if (!is_hashed_ && !host_.option("ttl") && put.size() >= least_for_mset) {
        std::size_t first = arguments.size() - put.size();
        for (std::size_t i = 0; i < put.size(); i++)
            rows.insert(rows.end(), {put[i], arguments[first + i]});
        arguments.resize(first);
    } else {
        deleted.insert(deleted.end(), put.begin(), put.end());
    }
    // Nobody reads a rebuild, or counts on a snapshot before its end.
    bool is_read =
        !host_.sync.is_staged && batch.record_count > 0 && !(batch.records[0].flags & TRICKLE_RECORD_OF_SNAPSHOT);
    if (queued_.scripts > 0 || (is_read && !batch.next) || !rows.empty())
        queue_write(batch, deleted, arguments, std::move(rows), is_read || queued_.scripts > 0);
    else
        run_script(write_script, batch.expected, deleted, arguments, true);
    return true;
}

/// A hash with a field that is no column, or a key of another type, is reported with no values.
void Connection::report_hash(std::uint32_t target, std::string_view id, const redisReply *reply) const {
    std::span columns(host_.targets()[target].columns, host_.targets()[target].column_count);
    std::span<redisReply *> fields = elements_of(reply);
    std::vector<TrickleText> values(columns.size());
    bool is_row = reply->type == REDIS_REPLY_ARRAY;
    for (std::size_t i = 0; is_row && i + 1 < fields.size(); i += 2) {
        auto column = std::ranges::find(columns, view(text_of(fields[i])), &TrickleColumn::name);
        if ((is_row = column != columns.end()))
            values[column - columns.begin()] = text_of(fields[i + 1]);
    }
    host_.found({.id = {id.data(), id.size()}, .values = is_row ? values.data() : nullptr});
}

void Connection::report_rows(std::uint32_t target, const Command &keys) {
    std::size_t prefix_size = prefix_of(target, host_.sync.is_staged).size();
    // One reply at a time is in memory, however large the rows are.
    for (std::string_view key : keys)
        client_.send({is_hashed_ ? "HGETALL" : "GET", key});
    for (std::string_view key : keys) {
        Reply reply = client_.receive();
        key.remove_prefix(prefix_size);
        if (reply->type == REDIS_REPLY_ERROR && !view(text_of(reply.get())).starts_with("WRONGTYPE"))
            throw Failure(reply->str);
        if (reply->type == REDIS_REPLY_NIL || (reply->type == REDIS_REPLY_ARRAY && reply->elements == 0))
            continue;
        if (is_hashed_)
            report_hash(target, key, reply.get());
        else
            host_.found({.id = {key.data(), key.size()}, .document = text_of(reply.get())});
    }
}

void Connection::scan(std::uint32_t target) {
    each_key(prefix_of(target, host_.sync.is_staged), [&](const Command &keys) { report_rows(target, keys); });
}

void Connection::look_up(std::uint32_t target, std::span<const TrickleRecord> keys) {
    constexpr std::size_t stride = 500;
    for (std::size_t first = 0; first < keys.size(); first += stride) {
        std::vector<std::string> names;
        for (const TrickleRecord &key : keys.subspan(first, std::min(stride, keys.size() - first)))
            names.push_back(prefix_of(target, host_.sync.is_staged).append(view(key.id)));
        report_rows(target, {names.begin(), names.end()});
    }
}

std::string Connection::list_keys(std::uint32_t target, std::string cursor) {
    std::string prefix = prefix_of(target, host_.sync.is_staged);
    int steps = 20;
    do
        cursor = some_keys(prefix, cursor, [&](const Command &keys) {
            for (std::string_view key : keys)
                host_.found({.id = {key.data() + prefix.size(), key.size() - prefix.size()}});
        });
    while (!cursor.empty() && --steps > 0);
    return cursor;
}

/// One script for all would stop Redis for as long as that takes. So each key changes by itself, and none goes missing.
void Connection::swap_in(const char *expected) {
    require_no_eviction(expected);
    own_targets(expected, true);
    remove(expected, {checkpoint_key(false)});
    for (std::uint32_t target = 0; target < host_.targets().size(); target++) {
        if (host_.targets()[target].is_left_out)
            continue;
        std::string staged = prefix_of(target, true), live = prefix_of(target, false);
        for (const std::string &prefix : {live, staged})
            each_key(prefix, [&](const Command &keys) {
                std::vector<std::string> pairs;
                for (std::string_view key : keys)
                    for (const std::string &side : {staged, live})
                        pairs.push_back(side + std::string(key.substr(prefix.size())));
                run_script(copy_script, expected, {pairs.begin(), pairs.end()}, {});
            });
    }
    run_script(rename_script, expected, {checkpoint_key(false)}, {});
    each_key(staged_prefix(), [&](const Command &keys) { remove("", keys); });
}

const char *check_url(const char *text) {
    std::optional<Url> url = Url::parse(text);
    bool is_sound = url && (url->scheme == "redis" || url->scheme == "rediss") &&
                    url->path.find_first_not_of("0123456789") == std::string::npos;
    return is_sound ? nullptr
                    : "Write it as in redis://host:6379/0, or rediss:// for TLS. The user and the password go in a "
                      "user mapping.";
}

const char *check_ttl(const char *text) {
    return positive_number(text) > 0 && text[0] != '0' ? nullptr : "Give a number of seconds, from 1 to 2147483647.";
}

constexpr TrickleOption options[] = {{"url", TRICKLE_OPTION_REQUIRED, check_url},
                                     {"ttl", 0, check_ttl},
                                     ca_file_option,
                                     user_option,
                                     password_option,
                                     cert_file_option,
                                     key_file_option,
                                     {}};

constexpr TrickleDestination destination =
    describe<Connection>(TRICKLE_TRANSACTIONAL_BATCHES | TRICKLE_IDEMPOTENT_UPSERTS | TRICKLE_DELETES |
                             TRICKLE_COLOCATED_CHECKPOINT | TRICKLE_RECONCILIATION | TRICKLE_PARTIAL_SWAP,
                         TRICKLE_FORMAT_JSON | TRICKLE_FORMAT_COLUMNS, options);

} // namespace

} // namespace trickle::destination::redis

const TrickleDestination *trickle_destination() {
    return &trickle::destination::redis::destination;
}
