#include "destinations/kafka/client.hpp"

#include "destinations/options.hpp"
#include "destinations/text.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <utility>

namespace trickle::destination::kafka {

namespace {

constexpr const char *sync_header = "trickle.sync";
constexpr std::size_t least_timeout_ms = 100;
constexpr std::size_t kilobyte = 1024, buffer_size = 16 * kilobyte * kilobyte;

using Config = std::unique_ptr<rd_kafka_conf_t, void (*)(rd_kafka_conf_t *)>;

/// A null value leaves the default.
void set(const Config &config, const char *name, const char *value) {
    char error[512];
    if (value && rd_kafka_conf_set(config.get(), name, value, error, sizeof error) != RD_KAFKA_CONF_OK)
        throw Failure(error);
}

void set(const Config &config, const char *name, std::size_t value) {
    set(config, name, std::to_string(value).c_str());
}

void set_login(const Config &config, const Host &host, bool has_tls) {
    const char *user = host.option("user"), *password = host.option("password");
    if (!user != !password)
        throw Failure("the user mapping needs both user and password, or neither");
    if (!has_tls && (host.option("ca_file") || host.option("cert_file")))
        throw Failure("a certificate is given, but the url does not begin with kafkas://");
    set(config, "security.protocol", user ? (has_tls ? "sasl_ssl" : "sasl_plaintext") : has_tls ? "ssl" : "plaintext");
    if (user) {
        const char *mechanism = host.option("sasl_mechanism");
        set(config, "sasl.mechanism", mechanism ? mechanism : "SCRAM-SHA-512");
        set(config, "sasl.username", user);
        set(config, "sasl.password", password);
    }
    // Before 2.0, the library did not check the host's name by default.
    set(config, "ssl.endpoint.identification.algorithm", "https");
    set(config, "ssl.ca.location", host.option("ca_file"));
    set(config, "ssl.certificate.location", host.option("cert_file"));
    set(config, "ssl.key.location", host.option("key_file"));
}

Config config_of(const Host &host, rd_kafka_type_t type, const char *group) {
    std::optional<Brokers> brokers = Brokers::parse(host.option("url") ? host.option("url") : "");
    if (!brokers)
        throw Failure("the server has no sound url");
    Config config(rd_kafka_conf_new(), rd_kafka_conf_destroy);
    set(config, "bootstrap.servers", brokers->list.c_str());
    set(config, "client.id", "trickle");
    set(config, "socket.nagle.disable", "true");
    set(config, "enable.random.seed", "false");
    set(config, "allow.auto.create.topics", type == RD_KAFKA_PRODUCER ? "true" : "false");
    set_login(config, host, brokers->has_tls);
    if (type == RD_KAFKA_PRODUCER) {
        set(config, "enable.idempotence", "true");
        set(config, "partitioner", "murmur2_random");
        set(config, "compression.codec", host.option("compression"));
        set(config, "message.max.bytes", max_message_size(host));
        set(config, "message.timeout.ms", std::max<std::size_t>(host.timeout().count(), least_timeout_ms));
        set(config, "queue.buffering.max.kbytes", (buffer_size + max_message_size(host)) / kilobyte);
    } else if (group) {
        set(config, "group.id", group);
        set(config, "enable.auto.commit", "false");
        // It joins no group. But closing it waits this long for a commit that is on its way.
        set(config, "session.timeout.ms", "2000");
        set(config, "socket.timeout.ms", "6000");
    } else {
        set(config, "enable.partition.eof", "true");
        set(config, "auto.offset.reset", "earliest");
        set(config, "isolation.level", "read_uncommitted");
        set(config, "fetch.wait.max.ms", "10");
        set(config, "queued.max.messages.kbytes", buffer_size / kilobyte);
        set(config, "fetch.max.bytes", buffer_size / 4);
    }
    return config;
}

std::set<Client *> &open_clients() {
    static std::set<Client *> all;
    return all;
}

std::string_view view_of(const void *data, std::size_t size) {
    return {static_cast<const char *>(data), size};
}

} // namespace

std::optional<Brokers> Brokers::parse(std::string_view url) {
    constexpr std::int32_t max_port = 65535;
    bool has_tls = url.starts_with("kafkas://");
    if (!has_tls && !url.starts_with("kafka://"))
        return std::nullopt;
    std::string list(url.substr(url.find('/') + 2));
    for (std::size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
        end = list.find(',', start);
        std::optional<Url> one = Url::parse("kafka://" + list.substr(start, end - start));
        if (!one || positive_number(one->port) == 0 || positive_number(one->port) > max_port)
            return std::nullopt;
    }
    return list.find('/') == std::string::npos ? std::optional(Brokers{list, has_tls}) : std::nullopt;
}

std::size_t max_message_size(const Host &host) {
    constexpr std::size_t usual = 1'000'000;
    const char *size = host.option("max_message_size");
    return size ? positive_number(size) : usual;
}

Client::Client(const Host &host, rd_kafka_type_t type, const char *group)
    : host_(host), writer_(std::string(host.sync.name) + ' ' + host.sync.id) {
    Config config = config_of(host, type, group);
    // Only this one is called in the library's threads. The others are called by a poll.
    rd_kafka_conf_set_log_cb(config.get(), [](const rd_kafka_t *, int, const char *, const char *) {});
    rd_kafka_conf_set_opaque(config.get(), this);
    rd_kafka_conf_set_error_cb(config.get(), [](rd_kafka_t *, int error, const char *reason, void *self) {
        static_cast<Client *>(self)->note_error(error, reason);
    });
    if (type == RD_KAFKA_PRODUCER)
        rd_kafka_conf_set_dr_msg_cb(config.get(), [](rd_kafka_t *, const rd_kafka_message_t *message, void *self) {
            auto *client = static_cast<Client *>(self);
            client->reported_at_ = Clock::now();
            if (message->err)
                client->note_loss(reinterpret_cast<std::uintptr_t>(message->_private), message->err);
        });
    char error[512];
    rd_kafka_conf_t *given = config.release();
    handle_.reset(rd_kafka_new(type, given, error, sizeof error));
    if (!handle_) {
        rd_kafka_conf_destroy(given);
        throw Failure(error);
    }
    open_clients().insert(this);
    close_all_at_exit();
}

Client::~Client() {
    open_clients().erase(this);
    close();
}

/// A process that is told to end does so within a wait. Its threads must stop before OpenSSL's own handler frees what
/// they use. So this is registered later, which makes it run first.
void Client::close_all_at_exit() {
    [[maybe_unused]] static int once = std::atexit([] {
        for (Client *client : open_clients())
            client->close();
    });
}

void Client::close() noexcept {
    stop_reading();
    for (const auto &[name, topic] : topics_)
        rd_kafka_topic_destroy(topic);
    topics_.clear();
    handle_.reset();
}

void Client::stop_reading() noexcept {
    while (partitions_read_ > 0)
        rd_kafka_consume_stop(topic_read_, --partitions_read_);
    queue_.reset();
}

void Client::note_error(int error, const char *reason) noexcept {
    is_cut_off_ |= error == RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN;
    if (error == RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN && trouble_[0] != '\0')
        return;
    // With the time that it took, each failure would be logged as a new one.
    std::string_view text = reason;
    text = text.substr(0, text.find(" (after "));
    std::snprintf(trouble_, sizeof trouble_, "%.*s", static_cast<int>(text.size()), text.data());
}

void Client::note_loss(std::size_t tag, rd_kafka_resp_err_t error, bool is_certain) noexcept {
    Loss loss = loss_.value_or(Loss{tag, error, {}, is_certain});
    if (tag < loss.tag)
        loss = {tag, error, loss.refusal};
    if (error == RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE || error == RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE ||
        error == RD_KAFKA_RESP_ERR_INVALID_RECORD)
        loss.refusal = error;
    loss_ = loss;
}

std::string Client::explained(rd_kafka_resp_err_t error) const {
    return rd_kafka_err2str(error) + (trouble_[0] != '\0' ? std::string("; ") + trouble_ : "");
}

void Client::check_patience(Clock::time_point since) const {
    host_.pause();
    if (Clock::now() > since + host_.timeout())
        throw Failure(explained(RD_KAFKA_RESP_ERR__TIMED_OUT));
}

rd_kafka_topic_t *Client::topic_named(const std::string &name) {
    auto [found, is_new] = topics_.try_emplace(name);
    if (is_new && !(found->second = rd_kafka_topic_new(handle(), name.c_str(), nullptr))) {
        topics_.erase(found);
        throw Failure("topic " + name + ": " + rd_kafka_err2str(rd_kafka_last_error()));
    }
    return found->second;
}

Client::Metadata Client::describe(rd_kafka_topic_t *topic) {
    rd_kafka_poll(handle(), 0);
    for (Clock::time_point start = Clock::now();; check_patience(start)) {
        const rd_kafka_metadata_t *found = nullptr;
        rd_kafka_resp_err_t error = rd_kafka_metadata(handle(), 0, topic, &found, longest_call);
        rd_kafka_poll(handle(), 0);
        if (!error) {
            is_cut_off_ = false;
            trouble_[0] = '\0';
            return {found, rd_kafka_metadata_destroy};
        }
        if (is_cut_off_)
            throw Failure(trouble_);
        host_.pause(Milliseconds(glance));
    }
}

int Client::count_partitions(const std::string &topic) {
    for (Clock::time_point start = Clock::now();; host_.pause(Milliseconds(glance))) {
        Metadata found = describe(topic_named(topic));
        rd_kafka_resp_err_t error = found->topic_cnt == 1 ? found->topics->err : RD_KAFKA_RESP_ERR__BAD_MSG;
        if (!error || error == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART)
            return error ? 0 : found->topics->partition_cnt;
        // A topic that is being created has no leader yet.
        if (error != RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE || Clock::now() > start + host_.timeout())
            throw Failure("topic " + topic + ": " + rd_kafka_err2str(error));
    }
}

void Producer::send(const std::string &topic, const Message &message, std::size_t tag) {
    while (!loss_) {
        rd_kafka_resp_err_t error = rd_kafka_producev(
            handle(), RD_KAFKA_V_RKT(topic_named(topic)), RD_KAFKA_V_PARTITION(message.partition),
            RD_KAFKA_V_MSGFLAGS(RD_KAFKA_MSG_F_COPY), RD_KAFKA_V_KEY(message.key.data(), message.key.size()),
            RD_KAFKA_V_VALUE(const_cast<char *>(message.value.data()), message.value.size()),
            RD_KAFKA_V_HEADER(sync_header, writer_.c_str(), -1), RD_KAFKA_V_OPAQUE(reinterpret_cast<void *>(tag)),
            RD_KAFKA_V_END);
        if (error != RD_KAFKA_RESP_ERR__QUEUE_FULL)
            return error ? note_loss(tag, error, error == RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE) : void();
        // The queue empties within message.timeout.ms, one way or the other.
        rd_kafka_poll(handle(), glance);
        host_.pause();
    }
}

std::optional<Producer::Loss> Producer::flush() {
    // The library times a message out by itself, but looks only once a second.
    constexpr auto grace = std::chrono::seconds(2);
    for (reported_at_ = Clock::now(); rd_kafka_flush(handle(), glance) != RD_KAFKA_RESP_ERR_NO_ERROR;)
        check_patience(reported_at_ + grace);
    return std::exchange(loss_, {});
}

void Reader::read(const std::string &topic, std::int64_t offset,
                  const std::function<void(const Message &, bool)> &visit) {
    std::size_t count = count_partitions(topic);
    queue_.reset(rd_kafka_queue_new(handle()));
    for (topic_read_ = topic_named(topic); std::cmp_less(partitions_read_, count); partitions_read_++)
        if (rd_kafka_consume_start_queue(topic_read_, partitions_read_, offset, queue_.get()) != 0)
            throw Failure("could not read topic " + topic + ": " + explained(rd_kafka_last_error()));
    std::set<std::int32_t> ended;
    for (Clock::time_point heard_at = Clock::now(); ended.size() < count;) {
        check_patience(heard_at);
        std::unique_ptr<rd_kafka_message_t, void (*)(rd_kafka_message_t *)> got(
            rd_kafka_consume_queue(queue_.get(), glance), rd_kafka_message_destroy);
        if (!got) {
            rd_kafka_poll(handle(), 0);
            continue;
        }
        if (got->err == RD_KAFKA_RESP_ERR__PARTITION_EOF) {
            ended.insert(got->partition);
        } else if (got->err) {
            throw Failure("could not read topic " + topic + ": " + explained(got->err));
        } else if (!ended.contains(got->partition)) {
            rd_kafka_headers_t *headers = nullptr;
            const void *name = nullptr;
            std::size_t size = 0;
            if (!rd_kafka_message_headers(got.get(), &headers))
                rd_kafka_header_get_last(headers, sync_header, &name, &size);
            visit({view_of(got->key, got->key_len), view_of(got->payload, got->len), got->partition},
                  view_of(name, size) == writer_);
        }
        heard_at = Clock::now();
    }
    stop_reading();
}

} // namespace trickle::destination::kafka
