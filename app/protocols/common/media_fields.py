"""The fields that say how media are read. They are ours and vLLM's, and every protocol that takes media takes them."""

from pydantic import Field

from app.protocols.common.wire import Body, Integer, Number, first
from engine import MediaOptions


class ProcessorArguments(Body):
    max_soft_tokens: Integer | None = Field(None, description="The same as visual_token_budget.")
    fps: Number | None = Field(None, description="The same as video_fps.")
    num_frames: Integer | None = Field(None, description="The same as video_max_frames.")
    use_audio_in_video: bool | None = None


class MediaFields(Body):
    visual_token_budget: Integer | None = Field(None, description="Tokens for each image: 70, 140, 280, 560 or 1120.")
    video_fps: Number | None = Field(None, description="Frames taken from each second of a video.")
    video_max_frames: Integer | None = Field(None, description="The most frames taken from a video.")
    use_audio_in_video: bool | None = Field(None, description="Whether a video's soundtrack is heard.")
    mm_processor_kwargs: ProcessorArguments | None = None

    def media(self) -> MediaOptions:
        nested = self.mm_processor_kwargs or ProcessorArguments.model_validate({})
        return MediaOptions(
            image_tokens=first(self.visual_token_budget, nested.max_soft_tokens),
            video_fps=first(self.video_fps, nested.fps),
            video_frames=first(self.video_max_frames, nested.num_frames),
            use_audio_in_video=first(self.use_audio_in_video, nested.use_audio_in_video),
        )
