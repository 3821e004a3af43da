#include "destinations/kafka/claim.hpp"

#include <cstring>

namespace trickle::destination::kafka {

namespace {

using Offsets = std::unique_ptr<rd_kafka_topic_partition_list_t, void (*)(rd_kafka_topic_partition_list_t *)>;

Offsets first_partition_of(const std::string &topic) {
    Offsets offsets(rd_kafka_topic_partition_list_new(1), rd_kafka_topic_partition_list_destroy);
    rd_kafka_topic_partition_list_add(offsets.get(), topic.c_str(), 0);
    return offsets;
}

} // namespace

void Register::fail(const std::string &topic, rd_kafka_resp_err_t error) const {
    throw Failure("could not claim topic " + topic + " in the consumer group " + group_ + ": " + explained(error));
}

std::string Register::get(const std::string &topic) {
    for (Clock::time_point start = Clock::now();; check_patience(start)) {
        Offsets offsets = first_partition_of(topic);
        rd_kafka_resp_err_t error = rd_kafka_committed(handle(), offsets.get(), longest_call);
        rd_kafka_poll(handle(), 0);
        const rd_kafka_topic_partition_t &found = *offsets->elems;
        if (!error && !found.err)
            return found.metadata ? std::string(static_cast<const char *>(found.metadata), found.metadata_size) : "";
        if (error != RD_KAFKA_RESP_ERR__TIMED_OUT)
            fail(topic, error ? error : found.err);
    }
}

void Register::set(const std::string &topic, const std::string &text) {
    Offsets offsets = first_partition_of(topic);
    offsets->elems->offset = 0;
    offsets->elems->metadata = strdup(text.c_str());
    offsets->elems->metadata_size = offsets->elems->metadata ? text.size() : 0;
    queue_.reset(rd_kafka_queue_new(handle()));
    if (rd_kafka_resp_err_t error = rd_kafka_commit_queue(handle(), offsets.get(), queue_.get(), nullptr, nullptr))
        fail(topic, error);
    std::unique_ptr<rd_kafka_event_t, void (*)(rd_kafka_event_t *)> answer(nullptr, rd_kafka_event_destroy);
    for (Clock::time_point start = Clock::now(); !answer; answer.reset(rd_kafka_queue_poll(queue_.get(), glance)))
        check_patience(start);
    if (rd_kafka_resp_err_t error = rd_kafka_event_error(answer.get()))
        fail(topic, error);
}

bool Claims::claim(const std::string &topic) {
    std::string own = std::string(host_.sync.name) + ' ' + host_.sync.id + ' ', shut_by = door_.get(topic);
    if (shut_by.empty()) {
        // A name is written only once, or a write that was late could undo a rival's after that had won.
        std::string name = name_.get(topic);
        if (!name.starts_with(own))
            name_.set(topic, name = own + std::to_string(Clock::now().time_since_epoch().count()));
        if ((shut_by = door_.get(topic)).empty())
            door_.set(topic, shut_by = name);
    }
    return shut_by.starts_with(own) && name_.get(topic) == shut_by;
}

} // namespace trickle::destination::kafka
