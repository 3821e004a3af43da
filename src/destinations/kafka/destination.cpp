// Kafka: a topic for each table, and a message for each record. trickle keeps the checkpoint, and moves it once every
// message has been reported as stored. A message that fails can leave a gap, so all that follow it are sent again too,
// and the last message of each key is right in the end.
#include "destinations/kafka/claim.hpp"
#include "destinations/kafka/envelope.hpp"
#include "destinations/options.hpp"
#include "destinations/progress.hpp"

#include <set>

namespace trickle::destination::kafka {

namespace {

/// More than one message, since a partition's last offsets may be those of transactions' markers.
constexpr std::int64_t tail = RD_KAFKA_OFFSET_TAIL(10);

class Connection {
  public:
    explicit Connection(const Host &host);

    Occupancy inspect(std::uint32_t target);
    bool write(const TrickleBatch &batch);

  private:
    /// An empty one is claimed only if there is something to send.
    void require_topic(std::uint32_t target, bool is_to_send = true);
    /// Returns the bytes.
    std::size_t send(const TrickleRecord &record, std::size_t tag);
    std::optional<Producer::Loss> flush();
    void truncate(const TrickleRecord &record);
    void bury_keys(const std::string &topic);

    const Host &host_;
    std::unique_ptr<Producer> producer_ = std::make_unique<Producer>(host_);
    std::size_t max_size_ = max_message_size(host_);
    std::vector<Table> tables_;
    /// For each target, whether its topic is known to be this sync's.
    std::vector<bool> is_own_;
    std::optional<Claims> claims_;
    /// The most bytes to send before a flush. It falls until the brokers take them, which finds a topic's own limit.
    std::size_t window_ = SIZE_MAX;
    Progress stored_;
    std::string key_, value_;
};

Connection::Connection(const Host &host) : host_(host), is_own_(host.targets().size()) {
    std::map<std::string, const TrickleTarget *> owners;
    for (const TrickleTarget &target : host.targets()) {
        const std::string &topic = tables_.emplace_back(host, target).topic();
        // A table has several targets while its backlog has an earlier mapping.
        const TrickleTarget &other = *owners.emplace(topic, &target).first->second;
        if (std::string_view(other.source) != target.source && std::string_view(other.name) != target.name)
            throw Failure(std::string("tables ") + other.source + " and " + target.source + " would share topic " +
                          topic + "; name another in the option \"targets\"");
    }
    producer_->greet();
}

/// By the last message of each partition.
Occupancy Connection::inspect(std::uint32_t target) {
    std::map<std::int32_t, bool> ends_in_own;
    Reader(host_).read(tables_[target].topic(), tail,
                       [&](const Message &message, bool is_own) { ends_in_own[message.partition] = is_own; });
    return {!ends_in_own.empty(), std::ranges::all_of(ends_in_own, [](const auto &each) { return each.second; })};
}

/// trickle calls inspect() only before a snapshot, and a new url or prefix leads to other topics without one.
void Connection::require_topic(std::uint32_t target, bool is_to_send) {
    const std::string &topic = tables_[target].topic();
    if (is_own_[target])
        return;
    // Brokers that are creating it may say for a moment that there is none.
    constexpr Milliseconds pause(200);
    for (int tries = 10; producer_->count_partitions(topic) == 0; host_.pause(pause))
        if (--tries == 0)
            throw Failure("topic " + topic + " does not exist; create it, or let the brokers create topics");
    bool is_empty = true, is_own = host_.sync.may_replace;
    if (!is_own)
        Reader(host_).read(topic, tail, [&](const Message &, bool has_written) {
            is_empty = false;
            is_own |= has_written;
        });
    if (!is_own && is_empty && !is_to_send)
        return;
    if (!is_own && !(is_empty && (claims_ ? *claims_ : claims_.emplace(host_)).claim(topic)))
        throw Failure("topic " + topic +
                      (is_empty ? " is empty, but this sync has lost the claim to it"
                                : " has messages that this sync has not written") +
                      R"(; to take it over, rebuild the sync with "on_existing" set to "replace")");
    is_own_[target] = true;
}

std::size_t Connection::send(const TrickleRecord &record, std::size_t tag) {
    constexpr std::size_t room_for_framing = 200;
    Table &table = tables_[record.target];
    const std::string &topic = table.topic();
    // Messages with no key have an order only if they share a partition.
    Message message{.partition = 0};
    if (record.key.data) {
        table.write_key(key_, record.key);
        message = {key_};
    }
    table.write_value(value_, record);
    // The change is no poison for the size of its old row.
    if (record.old_document.data && message.key.size() + value_.size() + room_for_framing > max_size_) {
        TrickleRecord shorter = record;
        shorter.old_document = {};
        table.write_value(value_, shorter);
    }
    producer_->send(topic, {message.key, value_, message.partition}, tag);
    if (record.operation == TRICKLE_DELETE && record.key.data)
        producer_->send(topic, message, tag);
    return message.key.size() + value_.size();
}

/// Throws unless any loss may be the fault of what was sent.
std::optional<Producer::Loss> Connection::flush() {
    std::optional<Producer::Loss> loss = producer_->flush();
    if (loss && !loss->refusal)
        throw Failure("a message was not stored: " + producer_->explained(loss->error));
    if (producer_->is_broken())
        producer_ = std::make_unique<Producer>(host_);
    return loss;
}

/// Sends a tombstone for each key that has none yet, to the partition that has the key.
void Connection::bury_keys(const std::string &topic) {
    constexpr std::size_t max_memory = std::size_t{32} * 1024 * 1024, overhead = 100;
    std::set<std::pair<std::int32_t, std::string>> living;
    std::size_t memory = 0;
    // If it does so early, some keys get two.
    auto bury = [&] {
        std::size_t bytes = 0;
        auto settle = [&] {
            if (std::optional<Producer::Loss> loss = flush())
                throw Failure("a tombstone was not stored: " + producer_->explained(loss->error));
            bytes = 0;
        };
        for (const auto &[partition, key] : living) {
            producer_->send(topic, {key, {}, partition});
            if ((bytes += key.size() + overhead) >= window_)
                settle();
        }
        settle();
        living.clear();
        memory = 0;
    };
    Reader(host_).read(topic, RD_KAFKA_OFFSET_BEGINNING, [&](const Message &message, bool is_own) {
        if (!message.key.data())
            return;
        std::pair<std::int32_t, std::string> key(message.partition, message.key);
        std::size_t size = message.key.size() + overhead;
        if (message.value.data() && (is_own || host_.sync.may_replace))
            memory += living.insert(std::move(key)).second ? size : 0;
        else
            memory -= living.erase(key) * size;
        if (memory > max_memory)
            bury();
    });
    bury();
}

/// Debezium's snapshots do not begin with a "t", but a table with no key has no other way to lose its old rows.
void Connection::truncate(const TrickleRecord &record) {
    const std::string &topic = tables_[record.target].topic();
    bool is_keyed = host_.targets()[record.target].is_keyed;
    const char *events = host_.option("truncate_events");
    bool has_event = (!events || std::string_view(events) == "true") &&
                     (!(record.flags & TRICKLE_RECORD_OF_SNAPSHOT) || (!is_keyed && inspect(record.target).has_rows));
    require_topic(record.target, has_event);
    if (has_event) {
        send(record, 0);
        // A compacted topic refuses a message with no key, and the tombstones do for it.
        if (std::optional<Producer::Loss> loss = flush();
            loss && !(is_keyed && loss->error == RD_KAFKA_RESP_ERR_INVALID_RECORD))
            throw Failure("topic " + topic + " has refused a TRUNCATE: " + producer_->explained(loss->error));
    }
    if (is_keyed)
        bury_keys(topic);
}

bool Connection::write(const TrickleBatch &batch) {
    Records records = records_of(batch);
    for (std::size_t next = stored_.covered(batch, records); next < records.size();) {
        std::size_t end = next, bytes = 0;
        for (; end < records.size() && records[end].operation < TRICKLE_TRUNCATE && bytes < window_; end++) {
            require_topic(records[end].target);
            bytes += send(records[end], end);
        }
        if (end == next && records[end++].operation == TRICKLE_TRUNCATE)
            truncate(records[next]);
        host_.meanwhile();
        std::optional<Producer::Loss> loss = flush();
        if (loss && (loss->is_certain || end - next == 1)) {
            if (!batch.is_repair && loss->tag > 0)
                stored_ = {batch, records[loss->tag - 1]};
            host_.reject(loss->tag, "topic " + tables_[records[loss->tag].target].topic() + ": " +
                                        (loss->is_certain ? "the message is larger than max_message_size, which is " +
                                                                std::to_string(max_size_)
                                                          : rd_kafka_err2str(loss->refusal.value_or(loss->error))));
            window_ = SIZE_MAX;
            return false;
        }
        if (loss)
            window_ = std::min(window_, bytes) / 2 + 1;
        next = loss ? loss->tag : end;
    }
    claims_.reset();
    return true;
}

const char *check_url(const char *text) {
    return Brokers::parse(text) ? nullptr
                                : "Write it as in kafka://one:9092,two:9092, or kafkas:// for TLS. Credentials go in a "
                                  "user mapping.";
}

const char *check_prefix(const char *text) {
    constexpr std::size_t max_size = 100;
    return *text != '\0' && std::string_view(text).size() <= max_size && fit_for_topic(text) == text
               ? nullptr
               : "Use 1 to 100 letters, digits, dots, underscores and hyphens.";
}

const char *check_size(const char *text) {
    constexpr std::int32_t min_size = 1000, max_size = 100'000'000;
    std::int32_t size = positive_number(text);
    return size >= min_size && size <= max_size ? nullptr : "Give a number of bytes, from 1000 to 100000000.";
}

const char *check_compression(const char *text) {
    return unless_among(text, {"none", "gzip", "snappy", "lz4", "zstd"}, "Give none, gzip, snappy, lz4 or zstd.");
}

const char *check_decimals(const char *text) {
    return decimals_named(text) ? nullptr : "Give precise, string or double.";
}

const char *check_flag(const char *text) {
    return unless_among(text, {"true", "false"}, "Give true or false.");
}

/// GSSAPI would run kinit, and log in as the server's own user.
const char *check_mechanism(const char *text) {
    return unless_among(text, {"PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"},
                        "Give PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512.");
}

constexpr TrickleOption options[] = {{"url", TRICKLE_OPTION_REQUIRED, check_url},
                                     {"prefix", 0, check_prefix},
                                     {"decimal_handling", 0, check_decimals},
                                     {"truncate_events", 0, check_flag},
                                     {"max_message_size", 0, check_size},
                                     {"compression", 0, check_compression},
                                     {"sasl_mechanism", 0, check_mechanism},
                                     ca_file_option,
                                     user_option,
                                     password_option,
                                     cert_file_option,
                                     key_file_option,
                                     {}};

// Only JSON names its columns, and a backlog's rows may have others than their target.
constexpr TrickleDestination destination =
    describe<Connection>(TRICKLE_DELETES | TRICKLE_OLD_ROWS | TRICKLE_TYPED_VALUES | TRICKLE_EXCLUSIVE_TARGETS,
                         TRICKLE_FORMAT_JSON, options);

} // namespace

} // namespace trickle::destination::kafka

const TrickleDestination *trickle_destination() {
    return &trickle::destination::kafka::destination;
}
