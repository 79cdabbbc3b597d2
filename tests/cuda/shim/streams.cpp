#include "cuda_runtime.h"

void Stream::finish(size_t count) {
  for (; done < count; ++done) {
    waiting.front()();
    waiting.pop_front();
  }
}

void shim::enqueue(Stream* stream, Body work) {
  if (stream != nullptr && stream->capture != nullptr) {
    stream->capture->work.push_back(std::move(work));
  } else if (stream != nullptr && stream->is_lazy) {
    stream->waiting.push_back(std::move(work));
  } else {
    work();
  }
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, int /*flags*/, int /*priority*/) {
  *stream = new Stream{shim::are_new_streams_lazy};
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream != nullptr) stream->finish(stream->done + stream->waiting.size());
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int /*flags*/) {
  if (event->stream == nullptr) return cudaSuccess;
  if (Graph* const graph = event->stream->capture) {
    graph->streams.push_back(stream);
    stream->capture = graph;
  } else {
    shim::enqueue(stream, [seen = *event] { seen.stream->finish(seen.count); });
  }
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  stream->capture = new Graph{{}, {stream}};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = stream->capture;
  for (Stream* const member : (*graph)->streams) member->capture = nullptr;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (const shim::Body& work : graph->work) shim::enqueue(stream, work);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new Event;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {std::chrono::steady_clock::now(), stream,
            stream == nullptr ? 0 : stream->done + stream->waiting.size()};
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}
