// NATS JetStream: a message for each record, in a stream that only this sync writes to. Each message names the sequence
// number of the one before it, so the server refuses all that follow one which is lost, and all of a writer that
// another has overtaken. The checkpoint is in a second stream, where the first one's limits cannot discard it.
#include "destinations/nats/client.hpp"
#include "destinations/options.hpp"
#include "destinations/text.hpp"

#include <algorithm>
#include <cinttypes>
#include <tuple>
#include <vector>

namespace trickle::destination::nats {

namespace {

constexpr const char *operation_names[] = {"INSERT", "UPDATE", "DELETE", "TRUNCATE", "COMMIT"};
constexpr const char *expected_sequence = "Nats-Expected-Last-Sequence";
constexpr std::size_t max_id_size = 200, room_for_headers = 2 * max_id_size + 100;

/// Fit for a token of a subject, and for a stream's name.
std::string token_of(std::string_view text) {
    return shortened(percent_encoded(text, std::string(capitals) + "_-"), 150);
}

class Connection {
  public:
    explicit Connection(const Host &host) : host_(host) {
        for (const TrickleTarget &target : host.targets())
            subjects_.push_back(root_ + "." + token_of(target.name));
    }

    Checkpoint read_checkpoint();
    Occupancy inspect(std::uint32_t target);
    void claim(const TrickleClaim &claim);
    bool write(const TrickleBatch &batch);

  private:
    /// A seed, and a record's position, ordinal and part.
    using Place = std::tuple<std::int64_t, std::int64_t, std::int64_t, std::int32_t>;

    /// The checkpoint's message has these, in this order, with a space after each number.
    struct Stored {
        /// The stream's time of creation. It is negated if the stream lacks a message.
        std::int64_t created = 0;
        std::uint64_t last_sequence = 0;
        std::string text;
    };

    Stored load();
    void require(const char *expected);
    Ack publish(const Message &message);
    void store(const char *text);
    Owned<jsStreamInfo> find_or_add(const std::string &name, const std::string &root, std::int64_t per_subject,
                                    std::int64_t replicas);
    bool is_same_stream(const jsStreamInfo &stream, std::int64_t created);
    /// Empty unless a sync has written it. That of a replay is all zeros.
    static std::optional<Place> place_of(const natsMsg *message);
    void find_tail();
    void compose(const TrickleRecord &record, const TrickleBatch &batch, Message &message) const;
    std::span<const TrickleRecord> unpublished(const TrickleBatch &batch) const;
    bool publish_chain(std::span<const TrickleRecord> records, const TrickleBatch &batch);
    void publish_singly(const TrickleBatch &batch);

    const Host &host_;
    Client client_{host_};
    std::string prefix_ = host_.option("prefix") ? host_.option("prefix") : "trickle";
    std::string stream_ = prefix_ + "_" + token_of(host_.sync.name), root_ = prefix_ + "." + token_of(host_.sync.name);
    std::string checkpoints_ = prefix_ + "-checkpoints",
                checkpoint_subject_ = checkpoints_ + "." + token_of(host_.sync.name);
    std::vector<std::string> subjects_;
    bool has_keyed_subjects_ = host_.option("subjects") && host_.option("subjects") == std::string_view("key");
    std::uint64_t checkpoint_sequence_ = 0;

    // Of the stream of records.
    std::int64_t created_ = 0;
    std::uint64_t last_sequence_ = 0;
    std::size_t max_size_ = 0;
    /// Of the last message, when this connection began or a chain last broke.
    Place tail_;
};

Connection::Stored Connection::load() {
    Owned<natsMsg> message = client_.last_message(checkpoints_, checkpoint_subject_);
    checkpoint_sequence_ = message ? natsMsg_GetSequence(message.get()) : 0;
    Stored stored;
    if (!message || natsMsg_GetDataLength(message.get()) == 0)
        return stored;
    std::string body(natsMsg_GetData(message.get()), natsMsg_GetDataLength(message.get()));
    int used = 0;
    std::sscanf(body.c_str(), "%" SCNd64 " %" SCNu64 " %n", &stored.created, &stored.last_sequence, &used);
    stored.text = body.substr(used);
    return stored;
}

void Connection::require(const char *expected) {
    if (load().text != expected)
        throw Fenced();
}

Ack Connection::publish(const Message &message) {
    client_.begin_burst();
    client_.publish(message);
    client_.end_burst();
    Ack ack = client_.next_ack();
    if (ack.error == JSStreamWrongLastSequenceErr)
        throw Fenced();
    // A replicated stream of NATS 2.10 remembers the id of a message that it has refused.
    if (!ack.error && ack.sequence == 0)
        throw Failure(
            "it takes a message that it has not stored for a duplicate, until its duplicate window has passed");
    return ack.error ? throw Failure(ack.text) : ack;
}

void Connection::store(const char *text) {
    std::string body = std::to_string(created_) + " " + std::to_string(last_sequence_) + " " + text;
    checkpoint_sequence_ = publish({checkpoint_subject_,
                                    body,
                                    {{"Nats-Expected-Last-Subject-Sequence", std::to_string(checkpoint_sequence_)}}})
                               .sequence;
}

/// The time of creation can change while the stream stays, and a mark in its configuration would be lost to its user's
/// next update. But a stream that has been made anew has a stranger's message last, or too few.
bool Connection::is_same_stream(const jsStreamInfo &stream, std::int64_t created) {
    if (stream.Created == std::abs(created) || stream.State.Msgs == 0)
        return true;
    Owned<natsMsg> last = client_.last_message(stream_, root_ + ".>");
    return place_of(last.get()).has_value();
}

Occupancy Connection::inspect(std::uint32_t) {
    Stored stored = load();
    Owned<jsStreamInfo> stream = client_.find_stream(stream_);
    return {stream && stream->State.Msgs > 0,
            stream && !stored.text.empty() && is_same_stream(*stream, stored.created)};
}

Checkpoint Connection::read_checkpoint() {
    Stored stored = load();
    Owned<jsStreamInfo> stream = client_.find_stream(stream_);
    return {stored.text, stream && stored.created >= 0 && stream->State.LastSeq >= stored.last_sequence &&
                             is_same_stream(*stream, stored.created)};
}

Owned<jsStreamInfo> Connection::find_or_add(const std::string &name, const std::string &root, std::int64_t per_subject,
                                            std::int64_t replicas) {
    Owned<jsStreamInfo> info = client_.find_stream(name);
    if (!info) {
        std::string pattern = root + ".>";
        const char *subjects[] = {pattern.c_str()};
        jsStreamConfig config;
        jsStreamConfig_Init(&config);
        config.Name = name.c_str();
        config.Subjects = subjects;
        config.SubjectsLen = 1;
        config.MaxMsgsPerSubject = per_subject;
        config.Replicas = replicas;
        info = client_.add_stream(config);
    }
    if (info->Config->NoAck)
        throw Failure("stream " + name + " has no_ack, so nothing would tell what it has stored");
    return info;
}

std::optional<Connection::Place> Connection::place_of(const natsMsg *message) {
    if (!message || natsMsg_GetDataLength(message) == 0)
        return std::nullopt;
    std::string body(natsMsg_GetData(message), natsMsg_GetDataLength(message));
    auto [seed, position, ordinal, part] = Place();
    int used = 0;
    std::sscanf(body.c_str(),
                R"({"seed": %)" SCNd64 R"(, "stream_position": %)" SCNd64 R"(, "ordinal": %)" SCNd64
                R"(, "part": %)" SCNd32 R"(, "is_replay": %n)",
                &seed, &position, &ordinal, &part, &used);
    if (used == 0)
        return std::nullopt;
    return body[used] == 'f' ? Place(seed, position, ordinal, part) : Place();
}

/// What was published after the checkpoint is not published again, however long ago that was.
void Connection::find_tail() {
    tail_ = place_of(client_.last_message(stream_, root_ + ".>").get()).value_or(Place());
}

void Connection::claim(const TrickleClaim &claim) {
    require(claim.expected);
    Owned<jsStreamInfo> stream = find_or_add(stream_, root_, -1, 1);
    find_or_add(checkpoints_, checkpoints_, 1, stream->Config->Replicas);
    created_ = stream->Created;
    last_sequence_ = stream->State.LastSeq;
    max_size_ =
        std::min(client_.max_payload(),
                 static_cast<std::size_t>(stream->Config->MaxMsgSize > 0 ? stream->Config->MaxMsgSize : INT32_MAX));
    find_tail();
    store(claim.next);
}

void Connection::compose(const TrickleRecord &record, const TrickleBatch &batch, Message &message) const {
    auto flag = [](bool is_set) { return is_set ? "true" : "false"; };
    bool has_target = record.operation != TRICKLE_COMMIT;
    message.subject = has_target ? subjects_[record.target] : root_ + ".%";
    if (has_keyed_subjects_ && record.id.data)
        message.subject.append(".").append(token_of(view(record.id)));
    std::string &body = message.body = R"({"seed": )";
    body.append(std::to_string(batch.seed)).append(R"(, "stream_position": )").append(std::to_string(record.position));
    body.append(R"(, "ordinal": )")
        .append(std::to_string(record.ordinal))
        .append(R"(, "part": )")
        .append(std::to_string(record.part));
    body.append(R"(, "is_replay": )").append(flag(batch.is_repair));
    body.append(R"(, "is_snapshot": )").append(flag(record.flags & TRICKLE_RECORD_OF_SNAPSHOT));
    body.append(R"(, "is_last": )").append(flag(record.flags & TRICKLE_RECORD_ENDS_TRANSACTION));
    append_json_string(body += R"(, "change_id": )", view(record.change_id));
    body.append(R"(, "op": ")").append(operation_names[record.operation]).append("\"");
    if (has_target)
        append_json_string(body += R"(, "relation": )", host_.targets()[record.target].source);
    if (record.key.data)
        body.append(R"(, "key": )").append(view(record.key));
    if (record.document.data)
        body.append(record.operation == TRICKLE_DELETE ? R"(, "old": )" : R"(, "new": )").append(view(record.document));
    body += '}';

    // With the seed, or a change that follows a new snapshot could be taken for its own earlier copy.
    std::string id = std::to_string(batch.seed) + ":" + std::to_string(record.part) + ":";
    id += percent_encoded(view(record.change_id), "ABCDEF:/-._{}\"");
    message.headers[0] = {"Nats-Msg-Id", shortened(std::move(id), max_id_size)};
}

std::span<const TrickleRecord> Connection::unpublished(const TrickleBatch &batch) const {
    std::span<const TrickleRecord> records = records_of(batch);
    auto is_published = [&](const TrickleRecord &record) {
        return !batch.is_repair && batch.seed == std::get<0>(tail_) &&
               Place(batch.seed, record.position, record.ordinal, record.part) <= tail_;
    };
    return records.subspan(std::ranges::find_if_not(records, is_published) - records.begin());
}

/// A message is stored only if the stream ends where its predecessor should be. Naming that one by its id would be
/// exact, but replicas can disagree on the last id. So a stranger's message can stand in for one of ours, and only an
/// acknowledgement of each shows that none has. Returns whether all were stored.
bool Connection::publish_chain(std::span<const TrickleRecord> records, const TrickleBatch &batch) {
    // Later servers drop what is queued for a stream beyond 10,000 messages.
    constexpr std::size_t window = 5000;
    std::size_t sent = 0, answered = 0, stored = 0, stored_through = 0;
    auto confirm = [&] {
        Ack ack = client_.next_ack();
        answered++;
        if (!ack.error && !ack.is_duplicate && ack.sequence == last_sequence_ + ack.index + 1) {
            stored++;
            stored_through = std::max(stored_through, ack.index + 1);
        }
    };
    Message message;
    client_.begin_burst();
    while (sent < records.size() && stored == answered) {
        compose(records[sent], batch, message);
        message.headers[1] = {expected_sequence, std::to_string(last_sequence_ + sent++)};
        client_.publish(message);
        if (sent - answered == window)
            confirm();
    }
    host_.meanwhile();
    client_.end_burst();
    while (answered < sent)
        confirm();
    // The missing message cannot be put in its place, so only a new snapshot makes the stream right.
    if (stored < stored_through) {
        created_ = -created_;
        store(batch.expected);
        throw Fenced();
    }
    last_sequence_ += stored;
    return stored == records.size();
}

/// Goes on from where a chain has broken, with one message in flight. That tells why it broke, or gets past duplicates,
/// which are not stored and so cannot be named.
void Connection::publish_singly(const TrickleBatch &batch) {
    Owned<jsStreamInfo> stream = client_.find_stream(stream_);
    if (!stream || stream->State.LastSeq < last_sequence_ || !is_same_stream(*stream, created_))
        throw Fenced();
    last_sequence_ = stream->State.LastSeq;
    find_tail();
    require(batch.expected);
    Message message;
    for (const TrickleRecord &record : unpublished(batch)) {
        compose(record, batch, message);
        message.headers[1] = {expected_sequence, std::to_string(last_sequence_)};
        last_sequence_ = std::max(last_sequence_, publish(message).sequence);
    }
}

bool Connection::write(const TrickleBatch &batch) {
    std::span<const TrickleRecord> records = unpublished(batch);
    bool is_clean = true;
    Message message;
    for (const TrickleRecord &record : records) {
        // Most are nowhere near the limit, and are spared being written out twice.
        if (6 * (record.change_id.size + 300) + record.key.size + record.document.size < max_size_)
            continue;
        compose(record, batch, message);
        if (message.body.size() + room_for_headers > max_size_) {
            host_.reject(&record - batch.records,
                         "the message would have " + std::to_string(message.body.size() + room_for_headers) +
                             " bytes, and the most that NATS takes is " + std::to_string(max_size_));
            is_clean = false;
        }
    }
    if (!is_clean)
        return false;
    require(batch.expected);
    if (!publish_chain(records, batch))
        publish_singly(batch);
    if (batch.next)
        store(batch.next);
    return true;
}

const char *check_url(const char *text) {
    std::optional<Url> url = Url::parse(text);
    bool is_sound = url && (url->scheme == "nats" || url->scheme == "tls") && url->path.empty();
    return is_sound ? nullptr : "Write it as in nats://host:4222, or tls:// for TLS. Credentials go in a user mapping.";
}

const char *check_prefix(const char *text) {
    return *text != '\0' && std::string_view(text).size() <= 50 && token_of(text) == text
               ? nullptr
               : "Use 1 to 50 letters, digits, underscores and hyphens.";
}

const char *check_subjects(const char *text) {
    return unless_among(text, {"table", "key"}, "Give table or key.");
}

constexpr TrickleOption options[] = {{"url", TRICKLE_OPTION_REQUIRED, check_url},
                                     {"prefix", 0, check_prefix},
                                     {"subjects", 0, check_subjects},
                                     ca_file_option,
                                     user_option,
                                     password_option,
                                     token_option,
                                     {"nkey", TRICKLE_OPTION_OF_USER},
                                     {"nkey_seed", TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_SECRET},
                                     {"jwt", TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_SECRET},
                                     cert_file_option,
                                     key_file_option,
                                     {}};

constexpr TrickleDestination destination = describe<Connection>(TRICKLE_DELETES, TRICKLE_FORMAT_JSON, options);

} // namespace

} // namespace trickle::destination::nats

const TrickleDestination *trickle_destination() {
    return &trickle::destination::nats::destination;
}
